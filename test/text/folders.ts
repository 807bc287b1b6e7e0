import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { Steps } from "../../src/text/pacing.js";
import { loadTextModel, type TextModelOptions } from "../../src/text/text-model.js";
import { tokenizerFiles } from "../support/checkpoint-tokenizer.js";

/** Ids below 256 are bytes; then come <|endoftext|>, <|im_start|> and <|im_end|>. */
export const [END_OF_TEXT, TURN_START, TURN_END] = [256, 257, 258];

export const bytesOf = (text: string) => [...Buffer.from(text)];

/** Runs steps to their end without pausing. */
export function finish<Result>(steps: Steps<Result>) {
  for (;;) {
    const step = steps.next();
    if (step.done) return step.value;
  }
}

/** Loads the byte-level test tokenizer, with `files` added or replaced (or removed, when undefined). */
export async function loadFiles(files: Record<string, unknown> = {}, options: Partial<TextModelOptions> = {}) {
  const folder = mkdtempSync(join(tmpdir(), "octavo-text-"));
  try {
    for (const [name, content] of Object.entries({ ...tokenizerFiles(), ...files })) {
      if (content === undefined) continue;
      const verbatim = typeof content === "string" || Buffer.isBuffer(content);
      writeFileSync(join(folder, name), verbatim ? content : JSON.stringify(content));
    }
    return await loadTextModel({ folder, config: {}, ...options });
  } finally {
    rmSync(folder, { recursive: true });
  }
}

export function addedToken(id: number, content: string, flags = {}) {
  return { id, content, single_word: false, lstrip: false, rstrip: false, normalized: false, special: true, ...flags };
}

/** Llama 2's pipeline ("prepend") or Mistral's ("metaspace"), over byte fallback and a few words. */
export function sentencePieceDefinition(style: "prepend" | "metaspace") {
  const bytes = Array.from({ length: 256 }, (_, byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`);
  const names = ["<unk>", "<s>", "</s>", ...bytes, "▁", "a", "b", "é", "▁a", "▁b", "▁ab"];
  const metaspace = { type: "Metaspace", replacement: "▁", prepend_scheme: "first", split: false };
  const prepend = [
    { type: "Prepend", prepend: "▁" },
    { type: "Replace", pattern: { String: " " }, content: "▁" },
  ];
  const sequence = { Sequence: { id: "A", type_id: 0 } };
  return {
    version: "1.0",
    added_tokens: names.slice(0, 3).map((content, id) => addedToken(id, content)),
    normalizer: style === "prepend" ? { type: "Sequence", normalizers: prepend } : null,
    pre_tokenizer: style === "metaspace" ? metaspace : null,
    post_processor: {
      type: "TemplateProcessing",
      single: [{ SpecialToken: { id: "<s>", type_id: 0 } }, sequence],
      pair: [sequence, { Sequence: { id: "B", type_id: 1 } }],
      special_tokens: { "<s>": { id: "<s>", ids: [1], tokens: ["<s>"] } },
    },
    decoder: {
      type: "Sequence",
      decoders: [
        { type: "Replace", pattern: { String: "▁" }, content: " " },
        { type: "ByteFallback" },
        { type: "Fuse" },
        { type: "Strip", content: " ", start: 1, stop: 0 },
      ],
    },
    model: {
      type: "BPE",
      unk_token: "<unk>",
      byte_fallback: true,
      vocab: Object.fromEntries(names.map((name, id) => [name, id])),
      merges: ["▁ a", "▁ b", "▁a b"],
    },
  };
}
