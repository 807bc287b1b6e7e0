/** Spells the template engine's values as Python does, which is what the models were trained on. */

/** One of the engine's values. Lists hold arrays of them, and dictionaries hold maps. */
export interface Value {
  type: string;
  value: unknown;
  /** Of an integer that a double cannot hold. */
  digits?: string;
}

/** The keyword arguments of json.dumps. */
export interface DumpOptions {
  indent?: number;
  separators?: string[];
  sort_keys?: boolean;
  ensure_ascii?: boolean;
}

export function dumps(item: Value, options: DumpOptions = {}, margin = "\n"): string {
  const { indent, separators: [comma, colon] = [indent === undefined ? ", " : ",", ": "] } = options;
  const { value } = item;
  if (typeof value === "string") return quoteJson(value, options);
  if (typeof value === "number") return spellNumber(item);
  if (typeof value !== "object" || value === null) return String(value ?? null);

  const inner = margin + " ".repeat(indent ?? 0);
  const enclose = (open: string, members: string[], close: string): string =>
    indent === undefined || members.length === 0
      ? open + members.join(comma) + close
      : open + inner + members.join(comma + inner) + margin + close;
  const spell = (member: Value): string => dumps(member, options, inner);
  if (Array.isArray(value)) return enclose("[", value.map(spell), "]");
  const entries = [...(value as Map<string, Value>)];
  if (options.sort_keys) entries.sort(([a], [b]) => (a < b ? -1 : 1));
  const members = entries.map(([key, member]) => quoteJson(key, options) + colon + spell(member));
  return enclose("{", members, "}");
}

export function str(item: Value): string {
  if (item.type === "UndefinedValue") return "";
  return typeof item.value === "string" ? item.value : repr(item);
}

function repr(item: Value): string {
  const { value } = item;
  if (typeof value === "string") return quotePython(value);
  if (typeof value === "number") return spellNumber(item);
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(repr).join(", ")}]`;
  if (!(value instanceof Map)) return "None";
  return `{${[...value].map(([key, member]) => `${quotePython(key)}: ${repr(member)}`).join(", ")}}`;
}

function spellNumber({ type, value, digits }: Value): string {
  const number = value as number;
  if (type === "IntegerValue" || !Number.isFinite(number)) return digits ?? String(number);
  const [mantissa, exponent] = number.toExponential().split("e");
  if (Number(exponent) < -4 || Number(exponent) >= 16) {
    return `${mantissa}e${exponent[0]}${exponent.slice(1).padStart(2, "0")}`;
  }
  if (Object.is(number, -0)) return "-0.0";
  return Number.isInteger(number) ? `${number}.0` : String(number);
}

const hex = (character: string, width: number): string => character.charCodeAt(0).toString(16).padStart(width, "0");

function quoteJson(text: string, { ensure_ascii: asciiOnly }: DumpOptions): string {
  const quoted = JSON.stringify(text);
  return asciiOnly ? quoted.replace(/[^ -~]/g, (unit) => `\\u${hex(unit, 4)}`) : quoted;
}

const PYTHON_ESCAPES: Record<string, string> = { "\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\" };

function quotePython(text: string): string {
  const quote = text.includes("'") && !text.includes('"') ? '"' : "'";
  const escaped = text.replace(/[\\\p{Cc}\xa0\xad]/gu, (unit) => PYTHON_ESCAPES[unit] ?? `\\x${hex(unit, 2)}`);
  return quote + escaped.replaceAll(quote, `\\${quote}`) + quote;
}
