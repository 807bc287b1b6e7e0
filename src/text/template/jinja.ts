/** Hugging Face's Jinja, with Python's way of turning values into text. */

import { Environment, Interpreter, Template } from "@huggingface/jinja";
import type { NumberLiteral } from "../json-reader.js";
import { type DumpOptions, dumps, str, type Value } from "./python.js";

/** The parts of the syntax tree that are read here. */
interface Node {
  type: string;
  value?: string | Node;
  key?: Node;
  operand?: Node;
  filter?: Node;
  callee?: Node;
  args?: Node[];
  operator?: Node;
  left?: Node;
  right?: Node;
}

const convert = (plain: unknown): Value => new Environment().set("value", plain);

/** The library exports none of its value classes. */
function printedAsInPython(sample: unknown): new (value: unknown) => Value {
  return class extends (convert(sample).constructor as new (value: unknown) => Value) {
    override toString(): string {
      return str(this);
    }
  };
}

const [Text, Flag, Integer, Float, List, Dictionary] = ["", true, 1, 0.5, [], {}].map(printedAsInPython);

/** Maps are dictionaries that keep their order. Members that are undefined are left out. */
export function toValue(plain: unknown): Value {
  if (typeof plain === "string") return new Text(plain);
  if (typeof plain === "boolean") return new Flag(plain);
  if (typeof plain === "number") return Number.isInteger(plain) ? new Integer(plain) : new Float(plain);
  if (typeof plain !== "object" || plain === null) return convert(plain);
  // It loses its class between threads. A request's own objects are maps by now, so none can pass for one.
  if ("numberText" in plain) {
    const { numberText: text } = plain as NumberLiteral;
    return /[.eE]/.test(text) ? new Float(Number(text)) : Object.assign(new Integer(Number(text)), { digits: text });
  }
  if (Array.isArray(plain)) return new List(plain.map(toValue));
  const members = new Map<string, Value>();
  for (const [key, member] of plain instanceof Map ? plain : Object.entries(plain)) {
    if (member !== undefined) members.set(key, toValue(member));
  }
  return new Dictionary(members);
}

export const toJson = (plain: unknown): string => dumps(toValue(plain));

/** The library's own declarations do not resolve under Node's module rules. */
type InterpreterClass = new (
  scope: unknown,
) => {
  run(program: unknown): Value;
  evaluate(node: Node | undefined, scope: unknown): Value;
};

class PythonInterpreter extends (Interpreter as InterpreterClass) {
  override evaluate(node: Node | undefined, scope: unknown): Value {
    if (node?.type === "BinaryExpression" && node.operator?.value === "~") {
      return new Text(str(this.evaluate(node.left, scope)) + str(this.evaluate(node.right, scope)));
    }
    if (node?.type !== "FilterExpression") return super.evaluate(node, scope);
    const { callee = node.filter, args = [] } = node.filter as Node;
    switch (callee?.value) {
      case "tojson":
        return new Text(dumps(this.evaluate(node.operand, scope), this.#dumpOptions(args, scope)));
      case "string":
        return new Text(str(this.evaluate(node.operand, scope)));
      case "trim":
        if (args.length === 0) return new Text(str(this.evaluate(node.operand, scope)).trim());
    }
    return super.evaluate(node, scope);
  }

  #dumpOptions(args: Node[], scope: unknown): DumpOptions {
    const options = args.flatMap(({ key, value: argument }) => {
      const { value = null } = key ? this.evaluate(argument as Node, scope) : {};
      return value === null ? [] : [[key?.value, Array.isArray(value) ? value.map(str) : value]];
    });
    return Object.fromEntries(options);
  }
}

const NOW = new Template("{{ strftime_now(format) }}");
const RANGE = new Template("{{ range(*bounds) | tojson }}");

/** The library gives its globals only to its own interpreter. */
const GLOBALS = new Environment();
for (const [name, value] of Object.entries({
  ...{ true: true, false: false, none: null, True: true, False: false, None: null },
  raise_exception(message: string): never {
    throw new Error(message);
  },
  range: (...bounds: number[]): number[] => JSON.parse(RANGE.render({ bounds })),
  strftime_now: (format: string): string => NOW.render({ format }),
})) {
  GLOBALS.set(name, value);
}

export type Render = (variables: Record<string, unknown>) => string;

export function compileTemplate(source: string): Render {
  // Python's Jinja reads every line ending as \n.
  const { parsed } = new Template(source.replace(/\r\n?/g, "\n"));
  return (variables) => {
    const scope = new Environment(GLOBALS);
    for (const [name, value] of Object.entries(variables)) scope.setVariable(name, toValue(value));
    return new PythonInterpreter(scope).run(parsed).value as string;
  };
}
