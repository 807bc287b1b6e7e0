import type { FromSchema } from "json-schema-to-ts";
import { paced, type Steps } from "../../text/pacing.js";
import { StreamDecoder } from "../../text/stream-decoder.js";
import { bodyReader } from "../body-reader.js";
import { badField } from "../errors.js";
import type { Exchange } from "../exchange.js";
import { FLAG, TEXT } from "../field-types.js";
import { checkTokens, encodeWithoutContext, textTokenLimit } from "../generation/prompts.js";
import type { Service } from "../service.js";
import { CONVERSATION_FIELDS, readConversation, UNSUPPORTED_CONVERSATION } from "./conversation.js";

export const TOKENIZE_SCHEMA = {
  type: "object",
  properties: {
    model: TEXT,
    prompt: TEXT,
    ...CONVERSATION_FIELDS,
    add_special_tokens: FLAG,
    return_token_strs: FLAG,
  },
} as const;

export const DETOKENIZE_SCHEMA = {
  type: "object",
  required: ["tokens"],
  properties: { model: TEXT, tokens: { type: "array", description: "Token ids." } },
} as const;

const TOKENS_PER_STEP = 512;

type TokenizeBody = FromSchema<typeof TOKENIZE_SCHEMA>;
type DetokenizeBody = FromSchema<typeof DETOKENIZE_SCHEMA>;

export const readTokenizeBody = bodyReader<TokenizeBody>(TOKENIZE_SCHEMA, UNSUPPORTED_CONVERSATION);
export const readDetokenizeBody = bodyReader<DetokenizeBody>(DETOKENIZE_SCHEMA);

export async function tokenize(body: TokenizeBody, service: Service, exchange: Exchange): Promise<object> {
  const { prompt, messages } = body;
  const source = messages ? readConversation(messages, body) : prompt;
  if (source === undefined || (messages && prompt !== undefined)) {
    throw badField("prompt", "or messages is required, and not both");
  }
  const options = { field: messages ? "messages" : "prompt", addSpecialTokens: body.add_special_tokens ?? !messages };
  const tokens = Array.from(await encodeWithoutContext(service, source, options, exchange));
  return {
    count: tokens.length,
    max_model_len: service.engine.info.maxModelLength,
    tokens,
    token_strs: body.return_token_strs ? tokens.map((token) => service.text.tokenizer?.nameOf(token)) : null,
  };
}

export async function detokenize({ tokens }: DetokenizeBody, service: Service): Promise<object> {
  const limit = textTokenLimit(service);
  if (tokens.length > limit) throw badField("tokens", `must not have more than ${limit} items`);
  checkTokens(tokens, service.engine.info.vocabularySize, "tokens");
  const decoder = new StreamDecoder(service.text.vocabulary, false);
  return { prompt: await paced(decodeAll(decoder, tokens as number[])) };
}

function* decodeAll(decoder: StreamDecoder, tokens: number[]): Steps<string> {
  let text = "";
  for (let start = 0; start < tokens.length; start += TOKENS_PER_STEP) {
    const pieces = tokens.slice(start, start + TOKENS_PER_STEP).map((token) => decoder.push(token));
    text += pieces.join("");
    yield;
  }
  return text + decoder.flush();
}
