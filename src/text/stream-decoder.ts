import { StringDecoder } from "node:string_decoder";
import type { Vocabulary } from "./vocabulary.js";

/** A character has at most four bytes, so no more tokens than this can hold the start of an unfinished one. */
const UNFINISHED_TOKENS = 3;

/** Turns tokens into text one at a time, holding back the bytes of an unfinished character. */
export class StreamDecoder {
  readonly #vocabulary: Vocabulary;
  readonly #skipSpecial: boolean;
  readonly #keptSpecials: readonly string[];
  /** Present only while a character may be unfinished. */
  #fragments: StringDecoder | undefined;
  #stripSpace: boolean;

  /** The text continues `context`: it keeps its first space, and may finish the context's last character. */
  constructor(
    vocabulary: Vocabulary,
    skipSpecial: boolean,
    context: Int32Array = new Int32Array(),
    keptSpecials: readonly string[] = [],
  ) {
    this.#keptSpecials = keptSpecials;
    this.#vocabulary = vocabulary;
    this.#skipSpecial = skipSpecial;
    this.#stripSpace = vocabulary.padsFirstWord && context.every((token) => vocabulary.piece(token).special);
    for (const token of context.subarray(-UNFINISHED_TOKENS)) this.push(token);
  }

  push(token: number): string {
    const piece = this.#vocabulary.piece(token);
    if (piece.special && this.#skipSpecial && !this.#keptSpecials.includes(piece.text)) return "";
    let text = piece.text;
    if (!piece.complete) {
      this.#fragments ??= new StringDecoder("utf8");
      text = this.#fragments.write(piece.bytes);
    } else if (this.#fragments) {
      text = this.flush() + text;
    }
    if (!this.#stripSpace || text === "") return text;
    this.#stripSpace = false;
    return text.startsWith(" ") ? text.slice(1) : text;
  }

  pushAll(tokens: Iterable<number>): string {
    let text = "";
    for (const token of tokens) text += this.push(token);
    return text;
  }

  /** Gives up on an unfinished character, which becomes U+FFFD. */
  flush(): string {
    const rest = this.#fragments?.end() ?? "";
    this.#fragments = undefined;
    return rest;
  }
}
