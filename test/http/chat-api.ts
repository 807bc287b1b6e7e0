import Anthropic from "@anthropic-ai/sdk";
import { expect } from "vitest";
import type { HttpServerOptions } from "../../src/http/server.js";
import type { TextModelOptions } from "../../src/text/text-model.js";
import { TURN_END } from "../text/folders.js";
import { loadWithMarkers, MARKED_VOCABULARY_SIZE, toolTemplate } from "../text/templates.js";
import { startApi } from "./harness.js";

/** A server whose model knows tools and reasoning, and says what it is told to. */
export async function startChatApi(options: Partial<TextModelOptions> = {}, server: Partial<HttpServerOptions> = {}) {
  const text = await loadWithMarkers({ chatTemplate: toolTemplate(), ...options });
  const api = await startApi({ text, ...server }, { vocabularySize: MARKED_VOCABULARY_SIZE, maxModelLength: 4096 });
  return {
    ...api,
    anthropic: new Anthropic({ baseURL: api.url, apiKey: "none", maxRetries: 0 }),
    async willSay(reply: string) {
      const ids = await text.tokenizer?.encode(reply, { addSpecialTokens: false, limit: 9999 });
      api.engine.script = [...(ids ?? expect.fail()), TURN_END];
    },
    /** With each turn in ⟨⟩. */
    lastPrompt() {
      const pieces = [...(api.engine.requests.at(-1)?.prompt ?? [])].map((id) => text.vocabulary.piece(id).bytes);
      return Buffer.concat(pieces).toString().replaceAll("<|im_start|>", "⟨").replaceAll("<|im_end|>", "⟩");
    },
  };
}

export const hermesCall = (name: string, json: string) =>
  `<tool_call>{"name": "${name}", "arguments": ${json}}</tool_call>`;

/** Reasoning, text and two calls. */
export const FULL_REPLY = `<think>Hm.</think>Wait.${hermesCall("weather", '{"city": "Bern"}')}${hermesCall("now", "{}")}`;

/** Checks the framing of a stream of named events, and returns their data. */
export async function eventsOf(response: Response) {
  const frames = (await response.text()).split("\n\n");
  expect(frames.pop()).toBe("");
  return frames.map((frame) => {
    const [, name, data] = /^event: (.*)\ndata: (.*)$/.exec(frame) ?? expect.fail(frame);
    expect(JSON.parse(data).type).toBe(name);
    return JSON.parse(data);
  });
}

export const typesInTurn = (events: { type: string }[]) =>
  events.map(({ type }) => type).filter((type, index, types) => type !== types[index - 1]);
