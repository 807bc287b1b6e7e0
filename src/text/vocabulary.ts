/** What one token stands for. */
export interface Piece {
  bytes: Buffer;
  /** With U+FFFD in place of each fragment of a character. */
  text: string;
  /** The bytes are whole characters, and at least one. */
  complete: boolean;
  special: boolean;
}

export type Spelling = Pick<Piece, "bytes" | "special">;

/** The table from ids to bytes. It fills on use, so that start-up does not pay for 150,000 entries. */
export class Vocabulary {
  readonly #pieces = new Map<number, Piece>();

  /** `padsFirstWord`: encoding puts a space before a text's first word, which decoding must take off. */
  constructor(
    readonly spell: (token: number) => Spelling,
    readonly padsFirstWord: boolean,
  ) {}

  piece(token: number): Piece {
    let piece = this.#pieces.get(token);
    if (piece === undefined) {
      const { bytes, special } = this.spell(token);
      const text = bytes.toString();
      piece = { bytes, text, complete: bytes.length > 0 && bytes.equals(Buffer.from(text)), special };
      this.#pieces.set(token, piece);
    }
    return piece;
  }
}

/** Byte-level BPE spells printable Latin-1 bytes as themselves, and the other 68, in order, from U+0100 on. */
const UNPRINTABLE_BYTES = Array.from({ length: 256 }, (_, byte) => byte).filter(
  (byte) => byte <= 0x20 || (byte >= 0x7f && byte <= 0xa0) || byte === 0xad,
);

export function byteLevelBytes(name: string): Buffer {
  const codes = Array.from(name, (symbol) => symbol.charCodeAt(0));
  return Buffer.from(codes.map((code) => UNPRINTABLE_BYTES[code - 0x100] ?? code));
}

export function sentencePieceBytes(name: string): Buffer {
  const byte = /^<0x([0-9A-F]{2})>$/.exec(name);
  return byte ? Buffer.from(byte[1], "hex") : Buffer.from(name.replaceAll("▁", " "));
}
