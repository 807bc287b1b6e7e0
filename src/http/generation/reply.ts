import type { OutgoingHttpHeaders, ServerResponse } from "node:http";
import type { FastifyReply } from "fastify";
import type { Constraint } from "../../engine/api.js";
import type { Grammar } from "../../grammar/grammar.js";
import { paced } from "../../text/pacing.js";
import { afterReasoning, type Reasoning } from "../../text/reply/reasoning.js";
import { type ApiError, badField } from "../errors.js";
import { writeJson } from "../json-writer.js";
import { CLIENT_PATIENCE_MS, LIMITS } from "../limits.js";
import type { Service } from "../service.js";
import { readPrompts } from "./prompts.js";
import { type DeltaSink, Run } from "./run.js";
import { type Delta, mergeDelta, type Task, type Usage } from "./task.js";

/** How a protocol spells a reply: as one body, or as server-sent events. */
export interface ReplyFormat {
  readonly streamed: boolean;
  /** `choices` holds one merged delta for each choice, in order. */
  whole(choices: Delta[], usage: Usage): object;
  frames(delta: Delta): string;
  lastFrames(usage: Usage): string;
  errorFrames(error: ApiError): string;
}

/** Runs a task and sends its reply. Whatever can be refused is refused before a stream's headers are sent. */
export async function generateReply(
  service: Service,
  reply: FastifyReply,
  task: Task,
  format: ReplyFormat,
): Promise<FastifyReply> {
  const { exchange } = reply.request;
  const sequences = task.sources.length * task.choices;
  if (sequences > LIMITS.sequences) throw badField("n", `times the prompts must not exceed ${LIMITS.sequences}`);
  service.admission.admit(exchange, sequences);
  const prompts = await readPrompts(service, task, exchange);
  const constraint = task.grammar && (await constrain(service, task.grammar, prompts[0].reasoning, task));
  exchange.throwIfInterrupted();
  const sink = format.streamed ? new EventStream(reply, format) : new WholeReply(reply, format);
  new Run(service, exchange, task, sink).start(prompts, constraint);
  return reply;
}

function constrain(
  service: Service,
  answer: Grammar,
  reasoning: Reasoning | undefined,
  task: Task,
): Promise<Constraint> {
  return service.grammars.compile(reasoning ? afterReasoning(answer, reasoning) : answer, task.calls && "tools");
}

/** Node closes the socket once this long passes with a write making no progress. */
function dropIfUnread(response: ServerResponse): void {
  response.setTimeout(CLIENT_PATIENCE_MS);
}

class WholeReply implements DeltaSink {
  readonly #reply: FastifyReply;
  readonly #format: ReplyFormat;
  readonly #choices = new Map<number, Delta>();

  constructor(reply: FastifyReply, format: ReplyFormat) {
    this.#reply = reply;
    this.#format = format;
  }

  delta(delta: Delta): void {
    mergeDelta(this.#choices, delta);
  }

  end(usage: Usage): void {
    const choices = [...this.#choices.values()].sort((a, b) => a.index - b.index);
    dropIfUnread(this.#reply.raw);
    const reply = this.#reply;
    paced(writeJson(this.#format.whole(choices, usage)), () => reply.request.exchange.throwIfInterrupted()).then(
      (json) => reply.type("application/json").send(json),
      (error) => reply.send(error),
    );
  }

  fail(error: ApiError): void {
    this.#reply.send(error);
  }
}

/**
 * While the client is not reading, deltas merge instead of piling up as frames. So a slow client loses nothing, and
 * holds no more memory than the same request would unstreamed.
 */
class EventStream implements DeltaSink {
  readonly #response: ServerResponse;
  readonly #format: ReplyFormat;
  #backlog: Map<number, Delta> | undefined;

  constructor(reply: FastifyReply, format: ReplyFormat) {
    this.#response = reply.hijack().raw;
    this.#format = format;
    this.#response.writeHead(200, {
      ...(reply.getHeaders() as OutgoingHttpHeaders),
      "content-type": "text/event-stream; charset=utf-8",
      "cache-control": "no-cache",
      "x-accel-buffering": "no",
    });
    this.#response.flushHeaders();
  }

  delta(delta: Delta): void {
    if (this.#backlog) mergeDelta(this.#backlog, delta);
    else this.#write(this.#format.frames(delta));
  }

  end(usage: Usage): void {
    this.#close(this.#takeBacklog() + this.#format.lastFrames(usage));
  }

  fail(error: ApiError): void {
    this.#close(this.#takeBacklog() + this.#format.errorFrames(error));
  }

  #write(frames: string): void {
    if (frames === "" || this.#response.write(frames)) return;
    this.#backlog = new Map();
    dropIfUnread(this.#response);
    this.#response.once("drain", () => {
      if (this.#response.writableEnded) return;
      this.#response.setTimeout(0);
      this.#write(this.#takeBacklog());
    });
  }

  #close(frames: string): void {
    this.#response.end(frames);
    if (this.#response.writableLength > 0) dropIfUnread(this.#response);
  }

  #takeBacklog(): string {
    const deltas = [...(this.#backlog?.values() ?? [])];
    this.#backlog = undefined;
    return deltas.map((delta) => this.#format.frames(delta)).join("");
  }
}
