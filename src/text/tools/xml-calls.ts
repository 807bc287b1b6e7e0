/** Reads Qwen3-Coder's calls, whose values are bare text, into JSON that has the types of the tool's schema. */

import { tryJson } from "../../checkpoint/json.js";
import type { Steps } from "../pacing.js";
import type { Scanner } from "../reply/scanner.js";
import type { CallSink } from "./formats.js";
import { NAME } from "./json-calls.js";
import { isFreeText, isTextOrNull, jsonType, parameterSchema, textChoices, typesOf } from "./parameter-types.js";

const CLOSERS = ["\n</parameter>", "</parameter>"];
/** What follows a value whose closing tag the model forgot. */
const SEQUELS = ["\n<parameter=", "\n</function>\n</tool_call>"];
const PYTHON_WORDS = new Map(Object.entries({ True: "true", False: "false", None: "null" }));

export function* readXmlCall(scanner: Scanner, sink: CallSink, opener: string): Steps<boolean> {
  const unmarked = opener === "<function=";
  if (!unmarked && !(yield* scanner.acceptAfterSpace("<function="))) return false;
  const name = yield* scanner.run(NAME);
  const tool = sink.toolNamed(name);
  if (name === "" || (unmarked && !tool) || !(yield* scanner.accept(">"))) return false;
  sink.open(name);
  yield* scanner.space();
  if ((yield* scanner.peek()) === "{") yield* scanner.jsonValue(sink.write);
  else yield* readParameters(scanner, sink, tool?.function.parameters);
  yield* scanner.acceptAfterSpace("</function>");
  sink.close();
  yield* scanner.acceptAfterSpace("</tool_call>");
  return true;
}

/** A call that is cut off is left as unfinished JSON, so that it cannot pass for a whole one. */
function* readParameters(scanner: Scanner, sink: CallSink, root: unknown): Steps {
  let lead = "{";
  while (yield* scanner.acceptAfterSpace("<parameter=")) {
    const key = yield* scanner.run(/[^>]*/y);
    yield* scanner.accept(">");
    yield* scanner.accept("\n");
    sink.write(`${lead}${JSON.stringify(key)}: `);
    lead = ", ";
    if (!(yield* readValue(scanner, sink, parameterSchema(root, key), root))) return;
  }
  if (lead !== "{" && !scanner.cutOff) sink.write("}");
}

function* readValue(scanner: Scanner, sink: CallSink, schema: unknown, root: unknown): Steps<boolean> {
  if (sink.enforced && !isFreeText(schema) && !textChoices(schema)) {
    yield* scanner.jsonValue(sink.write);
    return yield* scanner.acceptAfterSpace("</parameter>");
  }
  const types = typesOf(schema, root);
  if (!isTextOrNull(types)) {
    let text = "";
    const closed = yield* readText(scanner, sink, (piece) => {
      text += piece;
    });
    if (closed) sink.write(typed(text, types));
    return closed;
  }
  if (types.has("null") && (yield* acceptNull(scanner))) {
    sink.write("null");
    return true;
  }
  sink.write('"');
  const closed = yield* readText(scanner, sink, (piece) => sink.write(JSON.stringify(piece).slice(1, -1)));
  if (closed) sink.write('"');
  return closed;
}

function* readText(scanner: Scanner, { enforced }: CallSink, emit: (text: string) => void): Steps<boolean> {
  const closer = yield* scanner.until(enforced ? CLOSERS : [...CLOSERS, ...SEQUELS], emit);
  if (closer !== undefined && SEQUELS.includes(closer)) scanner.text = closer + scanner.text;
  return closer !== undefined;
}

function* acceptNull(scanner: Scanner): Steps<boolean> {
  for (const word of ["null", "None"]) {
    for (const closer of CLOSERS) if (yield* scanner.accept(word + closer)) return true;
  }
  return false;
}

/** JSON is passed on as written, so a long integer keeps its digits. What the schema rules out stays a string. */
function typed(text: string, types: Set<string>): string {
  const json = PYTHON_WORDS.get(text.trim()) ?? text.trim();
  const value = tryJson(json);
  if (value === undefined || typeof value === "string") return JSON.stringify(text);
  return types.has("string") && !types.has(jsonType(value)) ? JSON.stringify(text) : json;
}
