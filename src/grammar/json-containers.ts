import { accepts } from "./automata.js";
import { readPattern } from "./json-strings.js";
import { literal, type Rules, repeat } from "./rules.js";
import { child, countRange, type FlatPart, type Part, refuse, valuesOf } from "./schema-parts.js";

export interface Nesting {
  /** The white space that may stand between two tokens of JSON. */
  readonly space: string;
  /** The rule for the values that meet all the parts, if there are any. */
  value(parts: readonly Part[]): string | undefined;
}

const isPresent = ({ schema }: Part): boolean => schema !== undefined;

/** `entries` is undefined where there can be none. */
function enclose(
  brackets: string,
  entries: string | undefined,
  mayBeEmpty: boolean,
  space: string,
): string | undefined {
  const [open, close] = Array.from(brackets, literal);
  const options = [mayBeEmpty && `${open} ${close}`, entries && `${open} ${space} ${entries} ${space} ${close}`];
  return options.filter(Boolean).join(" | ") || undefined;
}

function tupleKeyword({ schema }: FlatPart): string {
  return Array.isArray(schema.items) ? "items" : "prefixItems";
}

function itemSchema(part: FlatPart, index: number): Part {
  const tuple = tupleKeyword(part);
  const listed = child(part, tuple, index);
  return isPresent(listed) ? listed : child(part, tuple === "items" ? "additionalItems" : "items");
}

export function arrayRule(parts: readonly FlatPart[], nesting: Nesting): string | undefined {
  const { space } = nesting;
  const [min, max] = countRange(parts, "Items");
  const itemAt = (index: number): string | undefined =>
    index < max ? nesting.value(parts.map((part) => itemSchema(part, index)).filter(isPresent)) : undefined;
  const listed = Math.max(1, ...parts.map((part) => part.schema[tupleKeyword(part)]?.length ?? 0));
  const further = itemAt(listed);
  if (min > max) return undefined;

  // What may follow the item before `index`, or undefined if the array can neither end nor go on there.
  let tail = min <= listed ? "" : undefined;
  if (further) tail = repeat(`"," ${space} ${further}`, Math.max(0, min - listed), max - listed);
  for (let index = listed - 1; index > 0; index--) {
    const item = itemAt(index);
    const more = item && tail !== undefined ? `"," ${space} ${item} ${tail}` : undefined;
    tail = index < min ? more : more ? `(${more})?` : "";
  }
  const first = itemAt(0);
  return enclose("[]", first && tail !== undefined ? `${first} ${tail}` : undefined, min === 0, space);
}

function propertySchemas(part: FlatPart, name: string): Part[] {
  const patterns = Object.keys(part.schema.patternProperties ?? {})
    .filter((pattern) => accepts(readPattern(part, "patternProperties", pattern), name))
    .map((pattern) => child(part, "patternProperties", pattern));
  const own = [child(part, "properties", name), ...patterns].filter(isPresent);
  return own.length > 0 ? own : [child(part, "additionalProperties")].filter(isPresent);
}

function nameSchemas(parts: readonly FlatPart[]): Part[] {
  return parts.map((part) => child(part, "propertyNames")).filter(isPresent);
}

/** An object whose keys the model chooses. */
function recordRule(parts: readonly FlatPart[], nesting: Nesting): string | undefined {
  const { space } = nesting;
  const [min, max] = countRange(parts, "Properties");
  if (min > 1) throw refuse(blame(parts, "minProperties"), "minProperties", "cannot be enforced, as keys may repeat");
  const keys: Part[] = [{ schema: { type: "string" }, path: "a key" }, ...nameSchemas(parts)];
  const values = parts.map((part) => {
    const [pattern, second] = Object.keys(part.schema.patternProperties ?? {});
    if (pattern === undefined) return child(part, "additionalProperties");
    if (second !== undefined) throw refuse(part, "patternProperties", "cannot be enforced with several patterns");
    keys.push({ schema: { pattern }, path: `${part.path}/patternProperties` });
    return child(part, "patternProperties", pattern);
  });
  const [key, value] = [nesting.value(keys), nesting.value(values.filter(isPresent))];
  const entry = key && value && max > 0 && `${key} ":" ${space} ${value}`;
  return enclose("{}", entry ? `${entry} ${repeat(`"," ${space} ${entry}`, 0, max - 1)}` : undefined, min === 0, space);
}

function blame(parts: readonly FlatPart[], keyword: string): FlatPart {
  return parts.find(({ schema }) => keyword in schema) as FlatPart;
}

/** An object that names its properties gets those alone, in their order. */
export function objectRule(parts: readonly FlatPart[], rules: Rules, nesting: Nesting): string | undefined {
  const { space } = nesting;
  const required = new Set(valuesOf<string[]>(parts, "required").flat());
  const names = new Set([...valuesOf<object>(parts, "properties").flatMap(Object.keys), ...required]);
  if (names.size === 0) return recordRule(parts, nesting);
  const [min, max] = countRange(parts, "Properties");
  if (min > Math.max(1, required.size)) {
    throw refuse(blame(parts, "minProperties"), "minProperties", "cannot be enforced: list them as required");
  }
  if (max < names.size) {
    throw refuse(blame(parts, "maxProperties"), "maxProperties", "cannot be enforced below the number of properties");
  }

  const keys = nameSchemas(parts);
  // From the last property back: the entries from here on, and the same after an earlier entry.
  let entries: string | undefined;
  let tail = "";
  for (const name of [...names].reverse()) {
    const key = JSON.stringify(name);
    const allowed = keys.length === 0 || nesting.value([{ schema: { const: name }, path: `the key ${key}` }, ...keys]);
    const value = allowed && nesting.value(parts.flatMap((part) => propertySchemas(part, name)));
    if (!value && required.has(name)) return undefined;
    if (!value) continue;
    const entry = `${literal(`${key}:`)} ${space} ${value} ${tail}`;
    const mayEnd = !required.has(name) && (tail === "" || tail.endsWith("?"));
    entries = rules.add(entries && !required.has(name) ? `${entry} | ${entries}` : entry);
    tail = `("," ${space} ${entries})${mayEnd ? "?" : ""}`;
  }
  return enclose("{}", entries, required.size === 0 && min === 0, space);
}
