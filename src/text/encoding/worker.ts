import { workerData } from "piscina";
import { Tokenizer } from "tokenizers";
import { type Batch, encodeBatch } from "./batch.js";

const tokenizer = Tokenizer.fromString(workerData);

export default (batch: Batch): Promise<Int32Array[]> => encodeBatch(tokenizer, batch);
