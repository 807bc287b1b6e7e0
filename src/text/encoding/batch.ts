import type { Tokenizer } from "tokenizers";

export interface Batch {
  texts: string[];
  addSpecialTokens: boolean;
}

/** Several texts are spread over the binding's own threads, which a single one would only wake. */
export async function encodeBatch(tokenizer: Tokenizer, { texts, addSpecialTokens }: Batch): Promise<Int32Array[]> {
  const encodings =
    texts.length === 1
      ? [await tokenizer.encode(texts[0], null, { addSpecialTokens })]
      : await tokenizer.encodeBatch(texts, { addSpecialTokens });
  return encodings.map((encoding) => new Int32Array(encoding.getIds()));
}
