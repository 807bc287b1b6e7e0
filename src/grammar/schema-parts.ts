/** Reads a JSON Schema as lists of parts, all of which one value must meet. */

import { unescape as unescapeUrl } from "node:querystring";
import { Ajv2019 } from "ajv/dist/2019.js";
import { GrammarError } from "./grammar.js";

// biome-ignore lint/suspicious/noExplicitAny: the meta-schema has checked each keyword's type.
export type Keywords = Record<string, any>;

export interface Part {
  schema: Keywords | boolean;
  /** Where it is in the document, as a JSON pointer. */
  path: string;
}

/** A part whose $ref and allOf have been followed. */
export interface FlatPart extends Part {
  schema: Keywords;
}

export const ajv = new Ajv2019({ strict: false, validateFormats: false, logger: false });

const always = (): boolean => true;
/** For each keyword that a grammar cannot express, whether this use of it rules anything out. */
const UNENFORCEABLE: Record<string, (value: unknown, schema: Keywords) => boolean> = {
  not: always,
  if: always,
  contains: always,
  dependencies: always,
  dependentRequired: always,
  dependentSchemas: always,
  $dynamicRef: always,
  $recursiveRef: always,
  unevaluatedItems: (value) => value !== true,
  unevaluatedProperties: (value) => value !== true,
  uniqueItems: (value, { maxItems }) => value === true && !(maxItems <= 1),
  multipleOf: (value, { type }) => !(value === 1 && type === "integer"),
};

export function refuse({ path }: Part, keyword: string, problem: string): GrammarError {
  return new GrammarError(`has "${keyword}" at ${path}, which ${problem}`);
}

export function child({ schema, path }: Part, ...keys: (string | number)[]): Part {
  const escaped = keys.map((key) => String(key).replaceAll("~", "~0").replaceAll("/", "~1"));
  const own = (value: unknown, key: string | number): unknown =>
    typeof value === "object" && value !== null && Object.hasOwn(value, key) ? (value as Keywords)[key] : undefined;
  return { schema: keys.reduce(own, schema) as Part["schema"], path: [path, ...escaped].join("/") };
}

/** The subschemas that the keyword lists. */
export function children(part: FlatPart, keyword: string): Part[] {
  return ((part.schema[keyword] ?? []) as unknown[]).map((_, index) => child(part, keyword, index));
}

/** The value of the keyword in each part that has it. */
export function valuesOf<T = number>(parts: readonly FlatPart[], keyword: string): T[] {
  return parts.map(({ schema }) => schema[keyword]).filter((value) => value !== undefined);
}

/** The range that, say, minItems and maxItems leave. */
export function countRange(parts: readonly FlatPart[], noun: string): [min: number, max: number] {
  return [Math.max(0, ...valuesOf(parts, `min${noun}`)), Math.min(...valuesOf(parts, `max${noun}`))];
}

export class SchemaDocument {
  readonly root: Part;
  readonly #checked = new Set<string>();

  constructor(schema: unknown) {
    this.root = { schema: schema as Part["schema"], path: "#" };
  }

  /** Undefined if one of the parts allows no value. */
  flatten(parts: readonly Part[]): FlatPart[] | undefined {
    const flat = new Map<string, FlatPart>();
    const visit = (part: Part, trail: readonly string[]): boolean => {
      const { schema, path } = part;
      if (flat.has(path)) return true;
      if (!this.#checked.has(path)) checkPart(part);
      this.#checked.add(path);
      if (typeof schema === "boolean") return schema;
      if (schema.not === true || JSON.stringify(schema.not) === "{}") return false;
      const unenforceable = Object.keys(UNENFORCEABLE).find(
        (keyword) => keyword in schema && UNENFORCEABLE[keyword](schema[keyword], schema),
      );
      if (unenforceable) throw refuse(part, unenforceable, "cannot be enforced");
      flat.set(path, { schema, path });
      const inner = children({ schema, path }, "allOf");
      if (schema.$ref !== undefined) inner.push(this.#resolve(part, schema.$ref));
      const deeper = [...trail, path];
      if (inner.some((next) => deeper.includes(next.path))) throw refuse(part, "$ref", "leads back to itself");
      return inner.every((next) => visit(next, deeper));
    };
    return parts.every((part) => visit(part, [])) ? [...flat.values()] : undefined;
  }

  #resolve(part: Part, reference: string): Part {
    if (!/^#(\/|$)/.test(reference)) throw refuse(part, "$ref", "must be a pointer within the schema, like #/$defs/a");
    const rebased = (_: string, depth: number, keys: string[]): boolean =>
      typeof child(this.root, ...keys.slice(0, depth + 1), "$id").schema === "string";
    if (keysOf(part.path).some(rebased)) throw refuse(part, "$ref", "is inside a nested $id");
    const target = child(this.root, ...keysOf(unescapeUrl(reference)));
    if (target.schema === undefined) throw refuse(part, "$ref", "points to nothing");
    return target;
  }
}

function keysOf(pointer: string): string[] {
  return pointer
    .split("/")
    .slice(1)
    .map((key) => key.replaceAll("~1", "/").replaceAll("~0", "~"));
}

/** Draft 2019-09 reads both draft 7 and draft 2020-12, apart from the latter's prefixItems. */
function checkPart(part: Part): void {
  const { schema, path } = part;
  if (!ajv.validate("https://json-schema.org/draft/2019-09/schema", schema)) {
    const [{ instancePath, message, params }] = ajv.errors as NonNullable<typeof ajv.errors>;
    const allowed = params.allowedValues ? ` (${params.allowedValues.join(", ")})` : "";
    throw new GrammarError(`is not a valid JSON Schema: ${path}${instancePath} ${message}${allowed}`);
  }
  if (!Array.isArray((schema as Keywords).prefixItems ?? [])) throw refuse(part, "prefixItems", "must be an array");
}
