import { type ApiError, errorBody } from "../errors.js";
import type { ReplyFormat } from "../generation/reply.js";
import type { Delta, Usage } from "../generation/task.js";
import type { Service } from "../service.js";
import { LogprobWriter } from "./logprobs.js";
import type { SharedBody } from "./shared-fields.js";

const DONE = "data: [DONE]\n\n";

/** The envelope and stream framing that completions and chat completions share. */
export abstract class OpenAiFormat implements ReplyFormat {
  readonly streamed: boolean;
  protected readonly logprobs: LogprobWriter;
  readonly #head: { id: string; created: number; model: string };
  /** Every chunk starts alike, so this much is serialised once. */
  readonly #chunkStart: string;
  readonly #finalUsage: boolean;
  readonly #continuousUsage: boolean;

  constructor(service: Service, body: SharedBody, id: string, chunkObject: string) {
    this.streamed = body.stream ?? false;
    this.logprobs = new LogprobWriter(service.text.vocabulary, body.return_tokens_as_token_ids);
    this.#head = { id, created: Math.floor(Date.now() / 1000), model: service.servedModelNames[0] };
    this.#chunkStart = `data: ${JSON.stringify({ ...this.#head, object: chunkObject }).slice(0, -1)},"choices":[`;
    this.#finalUsage = body.stream_options?.include_usage ?? false;
    this.#continuousUsage = this.#finalUsage && (body.stream_options?.continuous_usage_stats ?? false);
  }

  abstract whole(choices: Delta[], usage: Usage): object;
  abstract frames(delta: Delta): string;

  lastFrames(usage: Usage): string {
    return this.#finalUsage ? `${this.#chunkStart}],"usage":${JSON.stringify(usageBody(usage))}}\n\n${DONE}` : DONE;
  }

  errorFrames(error: ApiError): string {
    return `data: ${JSON.stringify(errorBody(error))}\n\n${DONE}`;
  }

  protected envelope(object: string, choices: object[], usage: Usage): object {
    return { ...this.#head, object, choices, usage: usageBody(usage) };
  }

  /** `extra` holds further members of the chunk as JSON, each after a comma. */
  protected chunk(choice: object, usage: Usage, extra = ""): string {
    const usageMember = this.#continuousUsage ? `,"usage":${JSON.stringify(usageBody(usage))}` : "";
    return `${this.#chunkStart}${JSON.stringify(choice)}]${usageMember}${extra}}\n\n`;
  }
}

function usageBody({ promptTokens, cachedTokens, completionTokens }: Usage): object {
  return {
    prompt_tokens: promptTokens,
    completion_tokens: completionTokens,
    total_tokens: promptTokens + completionTokens,
    prompt_tokens_details: { cached_tokens: cachedTokens },
  };
}
