import type { Steps } from "../text/pacing.js";

/** A long list in a reply, whose items are spelled only as they are written. */
export class LazyList<Item> {
  constructor(
    readonly items: readonly Item[],
    readonly spell: (item: Item) => unknown,
  ) {}

  toJSON(): unknown[] {
    return this.items.map(this.spell);
  }
}

const ITEMS_PER_STEP = 64;

/** As JSON.stringify, but it can pause within each `LazyList` that objects, and lists of objects, lead to. */
export function* writeJson(value: unknown): Steps<string> {
  const members: string[] = [];
  if (value instanceof LazyList) {
    for (let start = 0; start < value.items.length; start += ITEMS_PER_STEP) {
      members.push(JSON.stringify(value.items.slice(start, start + ITEMS_PER_STEP).map(value.spell)).slice(1, -1));
      yield;
    }
  } else if (Array.isArray(value) && typeof value[0] === "object") {
    for (const item of value) members.push(yield* writeJson(item ?? null));
  } else if (typeof value === "object" && value !== null && !Array.isArray(value)) {
    for (const [key, member] of Object.entries(value)) {
      if (member !== undefined) members.push(`${JSON.stringify(key)}:${yield* writeJson(member)}`);
    }
    return `{${members.join()}}`;
  } else {
    return JSON.stringify(value);
  }
  return `[${members.join()}]`;
}
