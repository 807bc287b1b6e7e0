import fc from "fast-check";
import { Tokenizer as RustTokenizer } from "tokenizers";
import { describe, expect, test } from "vitest";
import { StreamDecoder } from "../../src/text/stream-decoder.js";
import { Tokenizer } from "../../src/text/tokenizer.js";
import { tokenizerFiles } from "../support/checkpoint-tokenizer.js";
import { bytesOf, sentencePieceDefinition, TURN_END } from "./folders.js";

describe("byte-level tokens", () => {
  const definition = tokenizerFiles()["tokenizer.json"];
  const { vocabulary } = new Tokenizer(definition);

  test("decode as the Rust library does, however broken their bytes are", async () => {
    const rust = RustTokenizer.fromString(JSON.stringify(definition));
    const run = fc.oneof(fc.array(fc.nat(TURN_END), { maxLength: 3 }), fc.string({ unit: "binary" }).map(bytesOf));
    const property = fc.asyncProperty(fc.array(run), fc.boolean(), async (runs, skipSpecial) => {
      const decoder = new StreamDecoder(vocabulary, skipSpecial);
      expect(decoder.pushAll(runs.flat()) + decoder.flush()).toBe(await rust.decode(runs.flat(), skipSpecial));
    });
    await fc.assert(property, { seed: 1, numRuns: 300 });
  });

  test("are held until their character is whole, and a byte-order mark is kept", () => {
    const decoder = new StreamDecoder(vocabulary, true);
    const pieces = bytesOf("\ufeff🦩 ").map((token) => decoder.push(token));
    expect(pieces).toEqual(["", "", "\ufeff", "", "", "", "🦩", " "]);
  });

  test("finish a character that the prompt began", () => {
    const bytes = bytesOf("x🦩");
    expect(new StreamDecoder(vocabulary, true, Int32Array.from(bytes.slice(0, 4))).push(bytes[4])).toBe("🦩");
  });

  test("that pad the embedding are empty, also inside a character", () => {
    const [first, second] = bytesOf("é");
    expect(new StreamDecoder(vocabulary, true).pushAll([300, first, 300, second])).toBe("é");
  });
});

describe.each(["prepend", "metaspace"] as const)("SentencePiece tokens (%s)", (style) => {
  const definition = sentencePieceDefinition(style);
  const tokenizer = new Tokenizer(definition);
  const { vocab } = definition.model;

  test("encode and decode as the Rust library does with the untouched file", async () => {
    const rust = RustTokenizer.fromString(JSON.stringify(definition));
    const unit = fc.constantFrom("a", "b", " ", "é", "\n", "🦩", "</s>");
    const property = fc.asyncProperty(fc.string({ unit }), async (text) => {
      const ids = (await rust.encode(text)).getIds();
      expect(await tokenizer.encode(text, { addSpecialTokens: true, limit: 999 })).toEqual(Int32Array.from(ids));
      expect(new StreamDecoder(tokenizer.vocabulary, true).pushAll(ids)).toBe(await rust.decode(ids, true));
    });
    await fc.assert(property, { seed: 2, numRuns: 200 });
  });

  test("keep a completion's first space, unless the prompt has no text", () => {
    const after = (...prompt: number[]) => new StreamDecoder(tokenizer.vocabulary, true, Int32Array.from(prompt));
    expect(after(vocab["<s>"], vocab["▁a"]).push(vocab["▁b"])).toBe(" b");
    expect(after(vocab["<s>"]).push(vocab["▁b"])).toBe("b");
  });
});
