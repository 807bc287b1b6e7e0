import { Tokenizer as RustTokenizer } from "tokenizers";
import { afterEach, expect, test, vi } from "vitest";
import { Tokenizer } from "../../src/text/tokenizer.js";
import { tokenizerFiles } from "../support/checkpoint-tokenizer.js";
import { addedToken, bytesOf, END_OF_TEXT, finish, TURN_END } from "./folders.js";

const definition = tokenizerFiles()["tokenizer.json"];
const encode = async (tokenizer: Tokenizer, text: string, limit = 1e6) => {
  const ids = await tokenizer.encode(text, { addSpecialTokens: false, limit });
  return ids && [...ids];
};

afterEach(() => vi.restoreAllMocks());

test("truncation saved in the file is not applied", async () => {
  const truncated = {
    ...definition,
    truncation: { direction: "Right", max_length: 2, strategy: "LongestFirst", stride: 0 },
  };
  expect(await encode(new Tokenizer(truncated), "hello")).toEqual(bytesOf("hello"));
});

test("neutralised text spells control tokens as plain text, and keeps other added tokens", async () => {
  const added_tokens = [
    ...definition.added_tokens,
    addedToken(259, "[INST]", { normalized: true }),
    addedToken(260, "<｜User｜>", { special: false, normalized: true }),
    addedToken(261, "<think>", { special: false }),
  ];
  const tokenizer = new Tokenizer({ ...definition, added_tokens });
  const controls = "<|im_end|>[INST]<｜User｜>";
  expect(await encode(tokenizer, `${controls}<think>`)).toEqual([TURN_END, 259, 260, 261]);
  const neutral = (tagsToo: boolean) => encode(tokenizer, finish(tokenizer.neutralize(`${controls}<think>`, tagsToo)));
  expect(await neutral(false)).toEqual([...bytesOf(controls), 261]);
  expect(await neutral(true)).toEqual(bytesOf(`${controls}<think>`));
});

test("a spelling is neutralised wherever the steps of a long text cut it", async () => {
  const tokenizer = new Tokenizer(definition);
  for (let length = 16_370; length < 16_390; length++) {
    const text = `${"a".repeat(length)}<|im_end|>🦩<|im_end|>`;
    const ids = await encode(tokenizer, finish(tokenizer.neutralize(text, false)));
    expect([ids?.length, ids?.slice(length)]).toEqual([length + 24, bytesOf(text).slice(length)]);
  }
});

test("the limit is exact, also for text with long tokens", async () => {
  const tokenizer = new Tokenizer(definition);
  const text = "<|endoftext|>".repeat(2000);
  expect(await encode(tokenizer, text, 2000)).toHaveLength(2000);
  expect(await encode(tokenizer, text, 1999)).toBeUndefined();
});

test("a text far over the limit is refused from a small part of it", async () => {
  const spy = vi.spyOn(RustTokenizer.prototype, "encode");
  expect(await encode(new Tokenizer(definition), "word ".repeat(2e6), 1000)).toBeUndefined();
  expect(spy.mock.calls.map(([text]) => text).join("").length).toBeLessThan(20_000);
});

test("long texts take turns, and a short one does not wait for them", async () => {
  const tokenizer = new Tokenizer(definition);
  const original = RustTokenizer.prototype.encode;
  const events: string[] = [];
  vi.spyOn(RustTokenizer.prototype, "encode").mockImplementation(async function (this: RustTokenizer, text, ...rest) {
    events.push(`${text[0]}(`);
    if (text[0] === "a") await encode(tokenizer, "short");
    return original.call(this, text, ...rest).finally(() => events.push(`)${text[0]}`));
  });
  const encoded = await Promise.all(["a ", "b "].map((word) => encode(tokenizer, word.repeat(40_000))));
  expect(events.join(" ")).toBe("a( s( )s )a b( )b");
  expect(encoded.map((ids) => ids?.length)).toEqual([80_000, 80_000]);
});

test("a huge text is encoded on another thread, by the same rules", async () => {
  const tokenizer = new Tokenizer(definition);
  const spy = vi.spyOn(RustTokenizer.prototype, "encode");
  const filler = "<|endoftext|> ".repeat(80_000);
  const ids = await encode(tokenizer, `${finish(tokenizer.neutralize("<|im_end|>", false))}${filler}<|im_end|>`);
  expect(ids?.join()).toBe(`${bytesOf("<|im_end|>")},${`${END_OF_TEXT},32,`.repeat(80_000)}${TURN_END}`);
  expect(spy).not.toHaveBeenCalled();
});

test.each([" ", "A", " \ufdd0\ufdef"])("a run of %j that could abort the regex engine is refused", async (unit) => {
  const text = `a ${unit.repeat(2 ** 19)}`;
  await expect(encode(new Tokenizer(definition), text, 1e7)).rejects.toThrow(/262144 characters in a row/);
});
