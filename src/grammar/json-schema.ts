/**
 * JSON Schema to rules. Every text that the rules match is valid. xgrammar's own converter does not promise that: it
 * drops the keywords that it does not know, and lets raw control characters into strings.
 */

import { isDeepStrictEqual } from "node:util";
import { matching } from "./automata.js";
import { GrammarError } from "./grammar.js";
import { arrayRule, type Nesting, objectRule } from "./json-containers.js";
import type { JsonStrings } from "./json-strings.js";
import { ANY_INTEGER, ANY_NUMBER, nextDouble, numbersBetween } from "./numbers.js";
import { literal, type Rules } from "./rules.js";
import { ajv, child, children, type FlatPart, type Part, refuse, SchemaDocument, valuesOf } from "./schema-parts.js";

/** The keywords that bear on each type. */
const KEYWORDS: Record<string, string[]> = {
  null: [],
  boolean: [],
  integer: ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"],
  number: ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"],
  string: ["minLength", "maxLength", "pattern", "format"],
  array: ["items", "prefixItems", "minItems", "maxItems"],
  object: [
    ...["properties", "required", "additionalProperties", "patternProperties"],
    ...["propertyNames", "minProperties", "maxProperties"],
  ],
};
const TYPES = Object.keys(KEYWORDS);
const ASSERTIONS = [...Object.values(KEYWORDS).flat(), "type", "enum", "const", "anyOf", "oneOf"];
/** How deep the proof that the options of a oneOf exclude each other looks into objects. */
const DISCRIMINATOR_DEPTH = 3;

function typeOf(value: unknown): string {
  if (value === null) return "null";
  if (Array.isArray(value)) return "array";
  return Number.isInteger(value) ? "integer" : typeof value;
}

function mentions(parts: readonly FlatPart[], type: string): boolean {
  return KEYWORDS[type].some((keyword) => valuesOf(parts, keyword).length > 0);
}

/** "number" stands for the numbers that are not integers. */
function allowedTypes(parts: readonly FlatPart[]): string[] {
  const allows = (type: string, { schema }: FlatPart): boolean => {
    const named = [schema.type ?? TYPES, schema.nullable === true ? "null" : []].flat();
    return named.includes(type) || (type === "integer" && named.includes("number"));
  };
  return TYPES.filter((type) => parts.every((part) => allows(type, part)));
}

/** The values that enum, const and type leave, if they are listed. */
function listedValues(parts: readonly FlatPart[]): unknown[] | undefined {
  const [first, ...others] = [...valuesOf<unknown[]>(parts, "enum"), ...valuesOf(parts, "const").map((one) => [one])];
  const types = allowedTypes(parts);
  return first?.filter((value) => types.includes(typeOf(value)) && others.every((list) => has(list, value)));
}

function has(list: readonly unknown[], value: unknown): boolean {
  return list.some((other) => isDeepStrictEqual(other, value));
}

export class JsonSchema implements Nesting {
  readonly #document: SchemaDocument;
  /** Undefined for parts that allow no value. */
  readonly #names = new Map<string, string | undefined>();
  readonly #reused = new Set<string | undefined>();

  constructor(
    schema: unknown,
    private readonly rules: Rules,
    private readonly strings: JsonStrings,
    readonly space: string,
  ) {
    this.#document = new SchemaDocument(schema);
  }

  rootRule(): string {
    const rule = this.value([this.#document.root]);
    if (rule === undefined) throw new GrammarError("allows no value: its keywords contradict each other");
    return rule;
  }

  value(parts: readonly Part[], settled: readonly string[] = []): string | undefined {
    const flat = this.#document.flatten(parts)?.filter(({ schema }) => ASSERTIONS.some((name) => name in schema));
    if (!flat) return undefined;
    const key = JSON.stringify([flat.map(({ path }) => path), settled]);
    if (this.#names.has(key)) {
      this.#reused.add(this.#names.get(key));
      return this.#names.get(key);
    }
    const name = this.rules.declare();
    this.#names.set(key, name);
    const options = this.#options(flat, settled).filter((option) => option !== undefined);
    if (options.length > 0) return this.rules.define(name, options.join(" | "));
    if (this.#reused.has(name)) throw refuse(flat[0], "$ref", "recurs into a schema that allows no value");
    this.#names.set(key, undefined);
    return undefined;
  }

  /** `settled` lists the unions of which an option is already among the parts. */
  #options(parts: readonly FlatPart[], settled: readonly string[]): (string | undefined)[] {
    for (const part of parts) {
      for (const keyword of ["anyOf", "oneOf"]) {
        const { path } = child(part, keyword);
        if (!(keyword in part.schema) || settled.includes(path)) continue;
        const options = children(part, keyword);
        if (keyword === "oneOf") this.#requireExclusive(part, parts, options);
        return options.map((option) => {
          if (this.#document.flatten([option])?.some((inner) => inner.path === part.path)) {
            throw refuse(option, "$ref", "leads back to itself");
          }
          return this.value([...parts, option], [...settled, path]);
        });
      }
    }
    const listed = listedValues(parts);
    if (listed) return listed.filter((value) => meets(value, parts)).map((value) => literal(JSON.stringify(value)));
    let types = allowedTypes(parts);
    // With no type, "properties" alone would allow any string. Nobody means that.
    if (types.length === TYPES.length && types.some((type) => mentions(parts, type))) {
      types = types.filter((type) => mentions(parts, type));
    }
    return types
      .filter((type) => type !== "integer" || !types.includes("number"))
      .map((type) => this.#typed(type, parts));
  }

  #typed(type: string, parts: readonly FlatPart[]): string | undefined {
    if (type === "null") return '"null"';
    if (type === "boolean") return '"true" | "false"';
    if (type === "string") return this.strings.rule(parts);
    if (type === "array") return arrayRule(parts, this);
    if (type === "object") return objectRule(parts, this.rules, this);
    return this.#number(parts, type === "integer");
  }

  #number(parts: readonly FlatPart[], integers: boolean): string | undefined {
    const above = valuesOf(parts, "exclusiveMinimum").map((bound) => nextDouble(bound, 1));
    const below = valuesOf(parts, "exclusiveMaximum").map((bound) => nextDouble(bound, -1));
    const min = Math.max(...valuesOf(parts, "minimum"), ...above);
    const max = Math.min(...valuesOf(parts, "maximum"), ...below);
    return this.rules.once(`number ${min} ${max} ${integers}`, () => {
      const unbounded = min === -Infinity && max === Infinity;
      const dfa = unbounded ? matching(integers ? ANY_INTEGER : ANY_NUMBER) : numbersBetween(min, max, integers);
      return dfa.isEmpty ? undefined : this.rules.automaton(dfa);
    });
  }

  /** A grammar can only offer the options, so no value may meet two of them. */
  #requireExclusive(union: FlatPart, parts: readonly FlatPart[], options: readonly Part[]): void {
    const exclusive = options.every((option, index) =>
      options.slice(0, index).every((other) => this.#contradict([...parts, option, other], 0)),
    );
    if (!exclusive) throw refuse(union, "oneOf", "cannot be enforced, as its options may overlap: use anyOf");
  }

  /** True only if no value meets all the parts. */
  #contradict(parts: readonly Part[], depth: number): boolean {
    const both = this.#document.flatten(parts);
    if (!both || listedValues(both)?.length === 0) return true;
    const differIn = (name: string): boolean => {
      const declared = both.map((part) => child(part, "properties", name)).filter(({ schema }) => schema !== undefined);
      return this.#contradict(declared, depth + 1);
    };
    const required = depth < DISCRIMINATOR_DEPTH ? valuesOf<string[]>(both, "required").flat() : [];
    return allowedTypes(both).every((type) => type === "object" && required.some(differIn));
  }
}

/** Whether a listed value also meets the keywords for its type. */
function meets(value: unknown, parts: readonly FlatPart[]): boolean {
  const keywords = KEYWORDS[typeOf(value)];
  return parts.every((part) => {
    const entries = Object.entries(part.schema).filter(([keyword]) => keywords.includes(keyword));
    if (entries.length === 0) return true;
    const schema = Object.fromEntries(entries);
    if (/"(\$ref|prefixItems)":/.test(JSON.stringify(schema))) {
      throw refuse(part, "enum", "cannot be enforced beside $ref or prefixItems");
    }
    try {
      return ajv.validate(schema, value);
    } finally {
      ajv.removeSchema(schema);
    }
  });
}
