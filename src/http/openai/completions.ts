import type { FromSchema } from "json-schema-to-ts";
import { textOf } from "../../text/reply/parts.js";
import { StreamDecoder } from "../../text/stream-decoder.js";
import type { Vocabulary } from "../../text/vocabulary.js";
import { bodyReader, isEmpty, never } from "../body-reader.js";
import { badField } from "../errors.js";
import type { Delta, Prompt, PromptSource, Task, Usage } from "../generation/task.js";
import { LIMITS } from "../limits.js";
import { UNSUPPORTED_SAMPLING } from "../sampling-fields.js";
import type { Service } from "../service.js";
import { readStructuredFields } from "../structured/fields.js";
import { OpenAiFormat } from "./format.js";
import { readPromptOptions, readSharedFields, SHARED_FIELDS, TOP_COUNT } from "./shared-fields.js";

export const COMPLETION_SCHEMA = {
  type: "object",
  required: ["prompt"],
  properties: {
    prompt: { type: ["string", "array"], description: "Text, token ids, or a list of either." },
    max_tokens: { type: "integer", minimum: 0 },
    logprobs: TOP_COUNT,
    ...SHARED_FIELDS,
  },
} as const;

type CompletionBody = FromSchema<typeof COMPLETION_SCHEMA>;

const DEFAULT_MAX_TOKENS = 16;

export const readCompletionBody = bodyReader<CompletionBody>(COMPLETION_SCHEMA, {
  ...UNSUPPORTED_SAMPLING,
  suffix: isEmpty,
  prompt_embeds: never,
  tools: isEmpty,
});

export function completionTask(body: CompletionBody, service: Service): Task {
  const { max_tokens: count, echo, logprobs, prompt_logprobs: promptLogprobs } = body;
  if (count === 0 && !echo && promptLogprobs === undefined) {
    throw badField("max_tokens", "must be at least 1, unless echo or prompt_logprobs is set");
  }
  return {
    ...readSharedFields(body, service),
    sources: readSources(body.prompt),
    promptOptions: readPromptOptions(body, { field: "prompt", addSpecialTokens: true }),
    grammar: readStructuredFields(body),
    maxTokens: count === undefined ? undefined : { count, field: "max_tokens" },
    defaultMaxTokens: DEFAULT_MAX_TOKENS,
    logprobs,
    promptLogprobs: echo && logprobs !== undefined ? Math.max(logprobs, promptLogprobs ?? 0) : promptLogprobs,
  };
}

/** The ids themselves are checked when each prompt is read. */
function readSources(prompt: CompletionBody["prompt"]): PromptSource[] {
  const single = typeof prompt === "string" || prompt.length === 0 || typeof prompt[0] === "number";
  const sources = single ? [prompt] : prompt;
  if (sources.length > LIMITS.prompts) throw badField("prompt", `must not hold more than ${LIMITS.prompts} prompts`);
  if (sources.every((source) => typeof source === "string" || Array.isArray(source))) return sources;
  throw badField("prompt", "must be text, token ids, or a list of either");
}

export class CompletionFormat extends OpenAiFormat {
  readonly #body: CompletionBody;
  readonly #vocabulary: Vocabulary;
  readonly #skipSpecial: boolean;
  readonly #offsets: TextOffsets[] = [];

  constructor(service: Service, body: CompletionBody, id: string) {
    super(service, body, `cmpl-${id}`, "text_completion");
    this.#body = body;
    this.#vocabulary = service.text.vocabulary;
    this.#skipSpecial = body.skip_special_tokens ?? true;
  }

  whole(choices: Delta[], usage: Usage): object {
    const spelled = choices.map((choice) => this.#choice(choice));
    return this.envelope("text_completion", spelled, usage);
  }

  frames(delta: Delta): string {
    return this.chunk(this.#choice(delta), delta.usage);
  }

  #choice(delta: Delta): object {
    const { echo, logprobs, prompt_logprobs: promptTopCount, return_token_ids: withIds } = this.#body;
    const { index, opening, finish } = delta;
    const echoed = echo && opening ? this.#promptText(opening.prompt) : "";
    return {
      index,
      text: echoed + textOf(delta.parts),
      logprobs: logprobs === undefined ? null : this.#logprobs(delta, echoed, logprobs),
      finish_reason: finish?.reason ?? null,
      stop_reason: finish?.cause ?? null,
      prompt_logprobs:
        promptTopCount === undefined ? undefined : this.logprobs.prompt(opening?.logprobs ?? [], promptTopCount),
      prompt_token_ids: withIds && opening ? [...opening.prompt.tokens] : undefined,
      token_ids: withIds ? delta.tokens : undefined,
    };
  }

  #promptText({ text, tokens }: Prompt): string {
    return text ?? this.#decoder().pushAll(tokens);
  }

  #logprobs({ index, opening, tokens, logprobs = [] }: Delta, echoed: string, topCount: number): object {
    if (opening) this.#offsets[index] = new TextOffsets(this.#decoder(opening.prompt.tokens), countCharacters(echoed));
    const offsets = this.#offsets[index].advance(tokens);
    if (!opening || !this.#body.echo) return this.logprobs.completion(tokens, logprobs, offsets, topCount);
    const prompt = [...opening.prompt.tokens];
    return this.logprobs.completion(
      [...prompt, ...tokens],
      [null, ...(opening.logprobs ?? []), ...logprobs],
      [...this.#promptOffsets(prompt, echoed), ...offsets],
      topCount,
    );
  }

  /** A special token takes room where the echoed text spells it, which is not so for one that the tokenizer added. */
  #promptOffsets(tokens: number[], echoed: string): number[] {
    const characters = Array.from(echoed);
    const decoder = this.#decoder();
    let offset = 0;
    return tokens.map((token) => {
      const start = offset;
      const { special, text } = this.#vocabulary.piece(token);
      const isSpelled = special && characters.slice(start, start + countCharacters(text)).join("") === text;
      offset += countCharacters(isSpelled ? text : decoder.push(token));
      return start;
    });
  }

  #decoder(context?: Int32Array): StreamDecoder {
    return new StreamDecoder(this.#vocabulary, this.#skipSpecial, context);
  }
}

/** Where each token starts in the text, in code points, as Python counts. */
class TextOffsets {
  readonly #decoder: StreamDecoder;
  #offset: number;

  constructor(decoder: StreamDecoder, offset: number) {
    this.#decoder = decoder;
    this.#offset = offset;
  }

  advance(tokens: readonly number[]): number[] {
    return tokens.map((token) => {
      const start = this.#offset;
      this.#offset += countCharacters(this.#decoder.push(token));
      return start;
    });
  }
}

function countCharacters(text: string): number {
  return Array.from(text).length;
}
