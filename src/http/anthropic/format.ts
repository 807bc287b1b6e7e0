import { isJsonObject, tryJson } from "../../checkpoint/json.js";
import type { Part } from "../../text/reply/parts.js";
import type { ApiError } from "../errors.js";
import { BlockFormat, namedEvent } from "../generation/block-format.js";
import type { Delta, Finish, Usage } from "../generation/task.js";
import type { Service } from "../service.js";
import type { MessagesBody } from "./request.js";

const ERROR_TYPES: Record<number, string> = {
  401: "authentication_error",
  404: "not_found_error",
  413: "request_too_large",
  500: "api_error",
  503: "overloaded_error",
};

export function anthropicErrorBody({ status, message }: ApiError): { type: "error"; error: object } {
  return { type: "error", error: { type: ERROR_TYPES[status] ?? "invalid_request_error", message } };
}

export class MessageFormat extends BlockFormat {
  readonly #head: object;

  constructor(service: Service, body: MessagesBody, id: string) {
    super(body.stream ?? false);
    this.#head = { id: `msg_${id}`, type: "message", role: "assistant", model: service.servedModelNames[0] };
  }

  whole([{ parts, finish, usage }]: Delta[]): object {
    return {
      ...this.#head,
      content: parts.map(contentBlock),
      ...stopMembers(finish as Finish),
      usage: usageBody(usage),
    };
  }

  errorFrames(error: ApiError): string {
    return namedEvent(anthropicErrorBody(error));
  }

  protected begin(usage: Usage): string {
    const message = { ...this.#head, content: [], stop_reason: null, stop_sequence: null, usage: usageBody(usage) };
    return namedEvent({ type: "message_start", message });
  }

  protected open(block: Part, index: number): string {
    return namedEvent({ type: "content_block_start", index, content_block: contentBlock(block) });
  }

  protected extend(part: Part, index: number): string {
    return namedEvent({ type: "content_block_delta", index, delta: blockDelta(part) });
  }

  protected close(_block: Part, index: number): string {
    return namedEvent({ type: "content_block_stop", index });
  }

  protected end(finish: Finish, usage: Usage): string {
    const delta = namedEvent({ type: "message_delta", delta: stopMembers(finish), usage: usageBody(usage) });
    return delta + namedEvent({ type: "message_stop" });
  }
}

/** `input` must be an object, so arguments that were cut off or are malformed give an empty one. */
function contentBlock({ kind, text, call }: Part): object {
  if (!call) return kind === "text" ? { type: "text", text } : { type: "thinking", thinking: text, signature: "" };
  const input = tryJson(text);
  return { type: "tool_use", id: call.id, name: call.name, input: isJsonObject(input) ? input : {} };
}

function blockDelta({ kind, text }: Part): object {
  if (kind === "call") return { type: "input_json_delta", partial_json: text };
  return kind === "text" ? { type: "text_delta", text } : { type: "thinking_delta", thinking: text };
}

function stopMembers({ reason, cause, awaitsResults }: Finish): object {
  if (typeof cause === "string") return { stop_reason: "stop_sequence", stop_sequence: cause };
  const stopReason = awaitsResults ? "tool_use" : reason === "length" ? "max_tokens" : "end_turn";
  return { stop_reason: stopReason, stop_sequence: null };
}

/** Here, unlike in OpenAI's protocols, cached tokens are not part of the input count. */
function usageBody({ promptTokens, cachedTokens, completionTokens }: Usage): object {
  return {
    input_tokens: promptTokens - cachedTokens,
    cache_read_input_tokens: cachedTokens,
    cache_creation_input_tokens: 0,
    output_tokens: completionTokens,
  };
}
