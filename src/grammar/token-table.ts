/**
 * The vocabulary as xgrammar sees it. Special tokens, and the virtual tokens that follow the real ones, are spelled with
 * a byte that no UTF-8 holds, so a grammar matches them only where it names them.
 */

import { setImmediate } from "node:timers/promises";
import { maskWords } from "../program/step-layout.js";

/** In shared memory. Token t is `bytes` from `offsets[t]` to `offsets[t + 1]`. */
export interface TokenTable {
  bytes: Uint8Array;
  offsets: Int32Array;
  /** By spelling. These have no bytes. */
  specialTokens: Map<string, number>;
}

export const VIRTUAL_BYTE = 0xff;
export const MOST_PROBES = 255;
/** About half a millisecond's worth, which streams do not notice. */
const TOKENS_PER_TURN = 128;

type Spell = (token: number) => { bytes: Buffer; special: boolean };

export async function readTokenTable(spell: Spell, size: number): Promise<TokenTable> {
  const offsets = new Int32Array(new SharedArrayBuffer(4 * (size + 1)));
  const specialTokens = new Map<string, number>();
  const runs: Buffer[] = [];
  for (let first = 0; first < size; first += TOKENS_PER_TURN) {
    const run: Buffer[] = [];
    for (let token = first; token < Math.min(size, first + TOKENS_PER_TURN); token++) {
      const { bytes, special } = spell(token);
      if (special) specialTokens.set(bytes.toString(), token);
      const drawable = !special && !bytes.includes(VIRTUAL_BYTE);
      if (drawable) run.push(bytes);
      offsets[token + 1] = offsets[token] + (drawable ? bytes.length : 0);
    }
    runs.push(Buffer.concat(run));
    await setImmediate();
  }
  const bytes = new Uint8Array(new SharedArrayBuffer(offsets[size]));
  bytes.set(Buffer.concat(runs));
  return { bytes, offsets, specialTokens };
}

export function tokenCount({ offsets }: TokenTable): number {
  return offsets.length - 1;
}

export function bytesOf({ bytes, offsets }: TokenTable, token: number): Uint8Array {
  return bytes.subarray(offsets[token], offsets[token + 1]);
}

/** The virtual token that is allowed where the grammar is complete. Probe n is this + 1 + n. */
export function endToken(table: TokenTable): number {
  return 32 * maskWords(tokenCount(table));
}

export const specialSpelling = (token: number): string => `token ${token};`;
export const probeSpelling = (probe: number): string => `probe ${probe};`;

/** xgrammar never allows a token with no bytes. */
export function spellAllTokens(table: TokenTable): Uint8Array[] {
  const virtual = (spelling: string): Uint8Array => Buffer.from([VIRTUAL_BYTE, ...Buffer.from(spelling)]);
  const tokens = Array.from({ length: endToken(table) }, (_, token) =>
    token < tokenCount(table) ? bytesOf(table, token) : new Uint8Array(),
  );
  for (const token of table.specialTokens.values()) tokens[token] = virtual(specialSpelling(token));
  const probes = Array.from({ length: MOST_PROBES }, (_, probe) => virtual(probeSpelling(probe)));
  return [...tokens, virtual("end"), ...probes];
}

export function hasBit(mask: Int32Array, token: number): boolean {
  return (mask[token >> 5] & (1 << token)) !== 0;
}

export function setBit(mask: Int32Array, token: number): void {
  mask[token >> 5] |= 1 << token;
}

export function clearBit(mask: Int32Array, token: number): void {
  mask[token >> 5] &= ~(1 << token);
}
