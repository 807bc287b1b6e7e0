/** A byte-level tokenizer with no merges: id n below 256 is byte n, and three special tokens follow. */

const SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
export const TEST_VOCABULARY_SIZE = 259;
export const TEST_EOS_TOKEN = 258;

const CHAT_TEMPLATE =
  "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}" +
  "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/** Printable Latin-1 bytes stand for themselves, and the others for the code points from 256 on. */
function byteVocabulary() {
  let next = 256;
  const printable = (byte: number) => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  return Object.fromEntries(
    Array.from({ length: 256 }, (_, byte) => [String.fromCodePoint(printable(byte) ? byte : next++), byte]),
  );
}

export function tokenizerFiles() {
  const byteLevel = { type: "ByteLevel", add_prefix_space: false, trim_offsets: true, use_regex: true };
  const flags = { single_word: false, lstrip: false, rstrip: false, normalized: false, special: true };
  return {
    "tokenizer.json": {
      version: "1.0",
      added_tokens: SPECIAL_TOKENS.map((content, index) => ({ id: 256 + index, content, ...flags })),
      normalizer: null,
      pre_tokenizer: byteLevel,
      post_processor: null,
      decoder: byteLevel,
      model: { type: "BPE", vocab: byteVocabulary(), merges: [] },
    },
    "tokenizer_config.json": { eos_token: "<|im_end|>", chat_template: CHAT_TEMPLATE },
  };
}
