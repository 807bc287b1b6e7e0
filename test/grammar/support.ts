import { Ajv2020 } from "ajv/dist/2020.js";
import formats from "ajv-formats";
import { z } from "zod";
import { Compiler } from "../../src/grammar/compiler.js";
import type { Grammar } from "../../src/grammar/grammar.js";
import { hasBit, readTokenTable } from "../../src/grammar/token-table.js";

/** Tokens that cross quotes, escapes and characters, as those of real vocabularies do. */
const LONG_TOKENS = [
  ...[
    '""',
    '":"',
    '","',
    '"}',
    '{"',
    '":',
    '",',
    '["',
    '"]',
    ' "',
    '."',
    'ab"',
    '":""',
    '"abc"',
    '"abcde"',
    '"é',
    '"\\',
  ],
  ...[
    '"abcdefghijklmno',
    'xyz","',
    "abc",
    "hello world, and more",
    "\\n",
    '\\"',
    "\\u00",
    'e9"',
    "nabc",
    "é鱻🦩",
    "12",
    ".5",
  ],
  ...["true", "null", "\n  ", "    ", "</think>", "></", "k>{"],
];
const SPECIAL = ["<|end|>", "[CALL]"];
const SPELLINGS = [
  ...Array.from({ length: 256 }, (_, byte) => Buffer.of(byte)),
  ...[...SPECIAL, ...LONG_TOKENS].map((text) => Buffer.from(text)),
];
export const [END, CALL] = [256, 257];
export const TOKENS = [...SPELLINGS.keys()];

export const table = await readTokenTable(
  (token) => ({ bytes: SPELLINGS[token], special: token === END || token === CALL }),
  SPELLINGS.length,
);
let compiler = new Compiler(table);

export const json = (schema: unknown): Grammar => ({ kind: "json", schema, field: "schema" });
export const textOf = (tokens: number[]) =>
  new TextDecoder("utf-8", { fatal: true }).decode(Buffer.concat(tokens.map((token) => SPELLINGS[token])));

export async function compile(grammar: Grammar, minTokens = 0) {
  if (compiler.aborted) compiler = new Compiler(table);
  const owner = compiler;
  const compiled = await owner.compile(grammar);
  const start = () => owner.match(compiled, { minTokens, stopTokens: [END] });
  return {
    /** Text goes in byte by byte. */
    async accepts(...pieces: (string | number)[]) {
      const matcher = await start();
      for (const token of pieces.flatMap((piece) => (typeof piece === "number" ? piece : [...Buffer.from(piece)]))) {
        if (!hasBit(await matcher.mask(), token)) return false;
        matcher.take(token);
      }
      return hasBit(await matcher.mask(), END);
    },
    /** A random walk that must never get stuck. Undefined if it has not ended after `limit` tokens. */
    async wander(random: () => number, limit = 400) {
      const matcher = await start();
      const tokens: number[] = [];
      const closers = [END, ...Buffer.from('"]},@.')];
      const urge = random() / 2;
      while (tokens.length < limit) {
        const mask = await matcher.mask();
        const allowed = TOKENS.filter((token) => hasBit(mask, token));
        if (allowed.length === 0) throw new Error(`Stuck after ${textOf(tokens)}`);
        const favoured = random() < urge ? (token: number) => closers.includes(token) : (token: number) => token > END;
        const pool = random() < 0.6 && allowed.some(favoured) ? allowed.filter(favoured) : allowed;
        const token = pool[Math.floor(random() * pool.length)];
        if (token === END) return textOf(tokens);
        matcher.take(token);
        tokens.push(token);
      }
      return undefined;
    },
  };
}

export function validator(schema: object) {
  const ajv = new Ajv2020({ strict: false, logger: false, validateSchema: false });
  formats.default(ajv);
  return ajv.compile(schema);
}

const object = (properties: object, rest: object = {}) => ({ type: "object", properties, ...rest });
const tree: z.ZodType = z.object({
  name: z.string().max(12),
  get children() {
    return z.array(tree).max(2);
  },
});

const ZOD = {
  strings: z.object({
    a: z.string().min(1),
    b: z.string().max(200),
    c: z.string().min(6).max(11),
    d: z.string().length(2),
  }),
  numbers: z.object({ a: z.int(), b: z.number().positive().lt(0.3), c: z.int().min(-12).max(1204), d: z.number() }),
  formats: z.object({ a: z.email(), b: z.uuid(), c: z.iso.datetime(), d: z.iso.date(), e: z.ipv4() }),
  "more formats": z.tuple([z.iso.time(), z.iso.duration(), z.email().max(100), z.base64(), z.nanoid(), z.ipv6()]),
  patterns: z.object({
    a: z
      .string()
      .regex(/^[a-z]+$/)
      .min(3)
      .max(5),
    b: z.string().startsWith("a\n").endsWith('"'),
  }),
  optional: z.object({
    a: z.boolean().optional(),
    b: z.null().optional(),
    c: z.enum(["é", '"']).nullable(),
    d: z.int().optional(),
  }),
  records: z.tuple([z.record(z.string().min(2), z.boolean()), z.record(z.enum(["a", "b"]), z.int())]),
  union: z.discriminatedUnion("kind", [
    z.object({ kind: z.literal("a"), x: z.int() }),
    z.object({ kind: z.literal(2) }),
  ]),
  overlap: z.union([z.string().max(10), z.string().min(14).max(30), z.literal("abcdefghijkl")]),
  arrays: z.object({
    a: z.array(z.boolean()).min(2).max(4),
    b: z.tuple([z.null()], z.int()),
    c: z.array(z.any()).max(1),
  }),
  recursion: tree,
};

/** As pydantic 2 writes them. */
const PYDANTIC = {
  $defs: {
    Cat: object({ kind: { const: "cat", title: "Kind", type: "string" } }, { required: ["kind"] }),
    Dog: object(
      { kind: { enum: ["dog", "pup"], type: "string" }, size: { $ref: "#/$defs/Size" } },
      { required: ["kind"] },
    ),
    Size: { enum: [1, 2], title: "Size", type: "integer" },
  },
  ...object({
    pet: { discriminator: { propertyName: "kind" }, oneOf: [{ $ref: "#/$defs/Cat" }, { $ref: "#/$defs/Dog" }] },
    size: { allOf: [{ $ref: "#/$defs/Size" }], default: 1 },
    price: {
      anyOf: [
        { type: "number", exclusiveMinimum: -1.25, maximum: 1e3 },
        { type: "string", pattern: "^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$" },
      ],
    },
    site: {
      anyOf: [{ format: "uri", maxLength: 2083, minLength: 1, type: "string" }, { type: "null" }],
      default: null,
    },
    tags: { patternProperties: { "^[a-c]{2}$": { type: "boolean" } }, type: "object" },
  }),
  required: ["pet", "price", "site"],
};

export const SCHEMAS: Record<string, object> = {
  ...Object.fromEntries(Object.entries(ZOD).map(([name, type]) => [`zod ${name}`, z.toJSONSchema(type)])),
  pydantic: PYDANTIC,
  "any object": { type: "object" },
  anything: {},
  intersection: {
    allOf: [
      object({ a: { type: "integer", minimum: 3 }, b: false }),
      object({ a: { maximum: 5 } }, { required: ["a", "c"] }),
    ],
  },
  "filtered enum": { enum: ["a", "long", 3, 7, null, { a: [1] }], maxLength: 2, minimum: 5 },
  ...Object.fromEntries(
    ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uri-reference", "uuid"].map(
      (format) => [format, { type: "string", format }],
    ),
  ),
};
