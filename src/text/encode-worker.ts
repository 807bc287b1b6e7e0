import { workerData } from "piscina";
import { Tokenizer } from "tokenizers";

export interface EncodeTask {
  text: string;
  addSpecialTokens: boolean;
}

const tokenizer = Tokenizer.fromString(workerData);

export default async function encode({ text, addSpecialTokens }: EncodeTask): Promise<Int32Array> {
  return new Int32Array((await tokenizer.encode(text, null, { addSpecialTokens })).getIds());
}
