import type { Piscina } from "piscina";
import type { Tokenizer } from "tokenizers";
import { sideThread } from "../side-thread.js";
import { type Batch, encodeBatch } from "./batch.js";

/** Longer batches take tens of milliseconds each, so they share one thread of libuv's pool and leave the rest free. */
const LONG_CHARACTERS = 65_536;
/**
 * The binding lists an encoding's ids, and frees it, on the calling thread: tens of milliseconds for more text than
 * this. Less is not worth the half second that another thread takes to load the tokenizer.
 */
const HUGE_CHARACTERS = 2 ** 20;

/** Encodes each batch where its size delays no smaller one, and no stream. */
export class Lanes {
  readonly #huge: Piscina<Batch, Int32Array[]>;
  #long: Promise<unknown> = Promise.resolve();

  /** `json` is what `tokenizer` was made from. */
  constructor(
    private readonly tokenizer: Tokenizer,
    json: string,
  ) {
    this.#huge = sideThread("encoding/worker.js", json);
  }

  encode(batch: Batch): Promise<Int32Array[]> {
    const characters = batch.texts.reduce((sum, text) => sum + text.length, 0);
    if (characters < LONG_CHARACTERS) return encodeBatch(this.tokenizer, batch);
    if (characters >= HUGE_CHARACTERS) return this.#huge.run(batch);
    const turn = this.#long.then(() => encodeBatch(this.tokenizer, batch));
    this.#long = Promise.allSettled([turn]).then(() => undefined);
    return turn;
  }
}
