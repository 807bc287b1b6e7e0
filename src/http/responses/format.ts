import type { Part } from "../../text/reply/parts.js";
import type { ApiError } from "../errors.js";
import { BlockFormat, namedEvent } from "../generation/block-format.js";
import type { Delta, Finish, Usage } from "../generation/task.js";
import type { Service } from "../service.js";
import type { ResponseBody } from "./request.js";

const SPELLINGS = {
  text: { idPrefix: "msg", events: "response.output_text", logprobs: [] },
  reasoning: { idPrefix: "rs", events: "response.reasoning_text", logprobs: undefined },
  call: { idPrefix: "fc", events: "response.function_call_arguments", logprobs: undefined },
};

const statusAfter = (finish?: Finish): string => (finish?.reason === "length" ? "incomplete" : "completed");

export class ResponseFormat extends BlockFormat {
  readonly #id: string;
  /** The members of a response that do not change while it is written. */
  readonly #settled: object;
  #eventCount = 0;

  constructor(service: Service, body: ResponseBody, id: string) {
    super(body.stream ?? false);
    const defaults = service.text.samplingDefaults;
    this.#id = id;
    this.#settled = {
      id: `resp_${id}`,
      object: "response",
      created_at: Math.floor(Date.now() / 1000),
      model: service.servedModelNames[0],
      instructions: body.instructions ?? null,
      max_output_tokens: body.max_output_tokens ?? null,
      metadata: body.metadata ?? {},
      parallel_tool_calls: body.parallel_tool_calls ?? true,
      previous_response_id: null,
      reasoning: { effort: body.reasoning?.effort ?? null, summary: null },
      store: false,
      temperature: body.temperature ?? defaults.temperature,
      top_p: body.top_p ?? defaults.top_p,
      text: { format: body.text?.format ?? { type: "text" } },
      tool_choice: body.tool_choice ?? "auto",
      tools: body.tools ?? [],
      truncation: "disabled",
      error: null,
      incomplete_details: null,
      usage: null,
    };
  }

  whole([{ parts, finish, usage }]: Delta[]): object {
    return this.#finished(parts, finish as Finish, usage);
  }

  errorFrames({ status, message }: ApiError): string {
    const opening = this.#eventCount === 0 ? this.begin() : "";
    const code = status === 400 ? "invalid_prompt" : "server_error";
    const failed = { ...this.#response("failed", this.blocks), error: { code, message } };
    return opening + this.#event("response.failed", { response: failed });
  }

  protected begin(): string {
    const response = this.#response("in_progress", []);
    return this.#event("response.created", { response }) + this.#event("response.in_progress", { response });
  }

  protected open(block: Part, index: number): string {
    const item = { ...this.#item(block, index, "in_progress"), content: block.call ? undefined : [] };
    const added = this.#event("response.output_item.added", { output_index: index, item });
    if (block.call) return added;
    return added + this.#blockEvent("response.content_part.added", block, index, { part: contentPart(block) });
  }

  protected extend(part: Part, index: number): string {
    const { events, logprobs } = SPELLINGS[part.kind];
    return this.#blockEvent(`${events}.delta`, part, index, { delta: part.text, logprobs });
  }

  protected close(block: Part, index: number, finish?: Finish): string {
    const { events, logprobs } = SPELLINGS[block.kind];
    const { text, call } = block;
    const done = call ? { name: call.name, arguments: text } : { text, logprobs };
    let frames = this.#blockEvent(`${events}.done`, block, index, done);
    if (!call) frames += this.#blockEvent("response.content_part.done", block, index, { part: contentPart(block) });
    const item = this.#item(block, index, statusAfter(finish));
    return frames + this.#event("response.output_item.done", { output_index: index, item });
  }

  protected end(finish: Finish, usage: Usage): string {
    return this.#event(`response.${statusAfter(finish)}`, { response: this.#finished(this.blocks, finish, usage) });
  }

  #finished(blocks: Part[], finish: Finish, { promptTokens, cachedTokens, completionTokens }: Usage): object {
    return {
      ...this.#response(statusAfter(finish), blocks),
      incomplete_details: finish.reason === "length" ? { reason: "max_output_tokens" } : null,
      usage: {
        input_tokens: promptTokens,
        input_tokens_details: { cached_tokens: cachedTokens, cache_write_tokens: 0 },
        output_tokens: completionTokens,
        output_tokens_details: { reasoning_tokens: finish.reasoningTokens },
        total_tokens: promptTokens + completionTokens,
      },
    };
  }

  #response(status: string, blocks: Part[]): object {
    const output = blocks.map((block, index) => {
      const wasCutOff = status !== "completed" && index === blocks.length - 1;
      return this.#item(block, index, wasCutOff ? "incomplete" : "completed");
    });
    return { ...this.#settled, status, output };
  }

  #item(block: Part, index: number, status: string): object {
    const id = this.#itemId(block, index);
    const { kind, text, call } = block;
    if (call) return { id, type: "function_call", status, call_id: call.id, name: call.name, arguments: text };
    const content = [contentPart(block)];
    if (kind === "reasoning") return { id, type: "reasoning", status, summary: [], content };
    return { id, type: "message", status, role: "assistant", content };
  }

  #itemId({ kind }: Part, index: number): string {
    return `${SPELLINGS[kind].idPrefix}_${this.#id}_${index}`;
  }

  #blockEvent(type: string, block: Part, index: number, members: object): string {
    return namedEvent({
      type,
      sequence_number: this.#eventCount++,
      item_id: this.#itemId(block, index),
      output_index: index,
      content_index: block.call ? undefined : 0,
      ...members,
    });
  }

  #event(type: string, members: object): string {
    return namedEvent({ type, sequence_number: this.#eventCount++, ...members });
  }
}

function contentPart({ kind, text }: Part): object {
  if (kind === "reasoning") return { type: "reasoning_text", text };
  return { type: "output_text", text, annotations: [], logprobs: [] };
}
