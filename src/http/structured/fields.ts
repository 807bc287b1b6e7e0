/** The request fields that ask for structured output. */

import type { Grammar } from "../../grammar/grammar.js";
import { notSupported } from "../body-reader.js";
import { badField } from "../errors.js";
import { OPTIONAL_FLAG, OPTIONAL_TEXT, TEXT } from "../field-types.js";

const SCHEMA = { type: ["object", "string", "boolean"], description: "A JSON Schema, or its text." } as const;
const CHOICES = { type: "array", minItems: 1, items: TEXT } as const;

export const STRUCTURED_FIELDS = {
  response_format: {
    type: "object",
    required: ["type"],
    properties: {
      type: { enum: ["text", "json_object", "json_schema"] },
      json_schema: { type: ["object", "null"], properties: { schema: SCHEMA } },
    },
  },
  structured_outputs: {
    type: "object",
    properties: {
      json: { ...SCHEMA, type: ["object", "string", "boolean", "null"] },
      json_object: OPTIONAL_FLAG,
      regex: OPTIONAL_TEXT,
      choice: { ...CHOICES, type: ["array", "null"] },
      grammar: OPTIONAL_TEXT,
    },
  },
  guided_json: SCHEMA,
  guided_regex: TEXT,
  guided_choice: CHOICES,
  guided_grammar: TEXT,
} as const;

/** A body that has been checked against STRUCTURED_FIELDS. */
export interface StructuredBody {
  response_format?: { type: string; json_schema?: { schema?: unknown } | null };
  structured_outputs?: Record<string, unknown>;
  guided_json?: unknown;
  guided_regex?: string;
  guided_choice?: readonly string[];
  guided_grammar?: string;
  guided_whitespace_pattern?: unknown;
}

export function jsonGrammar(schema: unknown, field: string): Grammar {
  if (schema === undefined) throw badField(field, "is required");
  return typeof schema === "string" ? { kind: "jsonText", source: schema, field } : { kind: "json", schema, field };
}

const READERS = {
  json: jsonGrammar,
  regex: (pattern, field): Grammar => ({ kind: "regex", pattern: pattern as string, field }),
  grammar: (source, field): Grammar => ({ kind: "ebnf", source: source as string, field }),
  choice: (texts): Grammar => ({
    kind: "choice",
    options: (texts as string[]).map((text) => ({ kind: "text", text })),
  }),
} satisfies Record<string, (value: unknown, field: string) => Grammar>;

const UNSUPPORTED_OPTIONS = ["structural_tag", "whitespace_pattern", "disable_any_whitespace"];

/** The one format that the body asks for, if any. */
export function readStructuredFields(body: StructuredBody): Grammar | undefined {
  const { response_format: format, structured_outputs: options = {} } = body;
  const unsupported = UNSUPPORTED_OPTIONS.find((name) => options[name]);
  if (unsupported) throw notSupported(`structured_outputs.${unsupported}`);
  if (body.guided_whitespace_pattern) throw notSupported("guided_whitespace_pattern");

  const asked = new Map<string, Grammar>();
  const ask = (field: string, value: unknown, read: (value: unknown, field: string) => Grammar): void => {
    asked.set(field, read(value, field));
  };
  if (format?.type === "json_object") ask("response_format", { type: "object" }, jsonGrammar);
  if (format?.type === "json_schema") {
    ask("response_format.json_schema.schema", format.json_schema?.schema, jsonGrammar);
  }
  if (options.json_object) ask("structured_outputs.json_object", { type: "object" }, jsonGrammar);
  for (const kind of Object.keys(READERS) as (keyof typeof READERS)[]) {
    if ((options[kind] ?? null) !== null) ask(`structured_outputs.${kind}`, options[kind], READERS[kind]);
    if (body[`guided_${kind}`] !== undefined) ask(`guided_${kind}`, body[`guided_${kind}`], READERS[kind]);
  }

  const [first, second] = asked.keys();
  if (second) throw badField(second, `cannot be combined with ${first}`);
  if (!first && Object.values(options).some(Boolean)) {
    throw badField("structured_outputs", "must have one of json, json_object, regex, choice and grammar");
  }
  return asked.get(first);
}
