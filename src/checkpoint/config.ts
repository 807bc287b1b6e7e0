import { UserError } from "../errors.js";
import { isJsonObject, type JsonObject } from "./json.js";

/** Far above any real dimension, and small enough that a product of two stays exact. */
const LARGEST_COUNT = 2 ** 24;

/** Typed access to config.json. A null counts as absent, and a key with no fallback is required. */
export class Config {
  constructor(
    private readonly values: JsonObject,
    private readonly prefix = "",
    /** What errors call it. */
    private readonly origin = "config.json",
  ) {}

  has(key: string): boolean {
    return this.values[key] != null;
  }

  /** For the few keys where null and absence differ. */
  isNull(key: string): boolean {
    return this.values[key] === null;
  }

  is(key: string, value: string): boolean {
    return this.values[key] === value;
  }

  keys(): string[] {
    return Object.keys(this.values);
  }

  /** A whole number from `least` to `most`. */
  count(key: string, fallback?: number, { least = 1, most = LARGEST_COUNT } = {}): number {
    const fits = (value: unknown): boolean =>
      Number.isInteger(value) && Number(value) >= least && Number(value) <= most;
    return this.read(key, fallback, fits, `a whole number from ${least} to ${most}`);
  }

  /** Ops hold their constants as FP32, so the number must be finite and above zero there too. */
  positive(key: string, fallback?: number): number {
    const fits = (value: unknown): boolean =>
      typeof value === "number" && Math.fround(value) > 0 && Math.fround(value) < Infinity;
    return this.read(key, fallback, fits, "a finite number above zero");
  }

  /** For a weight that is off when it is zero or absent. */
  positiveOrZero(key: string): number {
    return this.has(key) && this.values[key] !== 0 ? this.positive(key) : 0;
  }

  flag(key: string, fallback: boolean): boolean {
    return this.read(key, fallback, (value) => typeof value === "boolean", "true or false");
  }

  text(key: string): string {
    return this.read<string>(key, undefined, (value) => typeof value === "string" && value !== "", "some text");
  }

  list(key: string): unknown[] {
    return this.read<unknown[]>(key, undefined, Array.isArray, "a list");
  }

  /** Refuses by name any value that is not one of `supported`. */
  choice<T extends string | number | boolean>(key: string, supported: readonly T[], fallback?: T): T {
    const value = this.read(key, fallback, () => true, "");
    if (supported.includes(value)) return value;
    throw this.error(key, `is ${this.quote(key)}, which is not supported (supported: ${supported.join(", ")})`);
  }

  /** The entry of `table` that the key's value names. */
  lookUp<T>(key: string, table: Readonly<Record<string, T>>, fallback?: string): T {
    return table[this.choice(key, Object.keys(table), fallback)];
  }

  /** An absent section is empty. */
  section(key: string): Config {
    return new Config(this.read(key, {}, isJsonObject, "an object"), `${this.prefix}${key}.`, this.origin);
  }

  error(key: string, problem: string): UserError {
    return new UserError(`${this.origin}: ${this.prefix}${key} ${problem}`);
  }

  private quote(key: string): string {
    const value = this.values[key];
    return typeof value === "number" ? String(value) : JSON.stringify(value).slice(0, 80);
  }

  private read<T>(key: string, fallback: T | undefined, fits: (value: unknown) => boolean, wanted: string): T {
    if (!this.has(key)) {
      if (fallback === undefined) throw this.error(key, "is missing");
      return fallback;
    }
    if (!fits(this.values[key])) throw this.error(key, `must be ${wanted}, but is ${this.quote(key)}`);
    return this.values[key] as T;
  }
}
