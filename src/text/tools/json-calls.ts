/** Readers for the families whose arguments are JSON. That JSON is passed on as the model wrote it. */

import type { Steps } from "../pacing.js";
import type { Scanner } from "../reply/scanner.js";
import type { CallSink } from "./formats.js";

/** A name ends at white space, or at what any family puts after it. */
export const NAME_CHARACTER = '[^\\s<>\\[\\]{}"\\\\]';
export const NAME = new RegExp(`${NAME_CHARACTER}*`, "y");

export const DEEPSEEK_MARKERS = {
  callsBegin: "<｜tool▁calls▁begin｜>",
  callBegin: "<｜tool▁call▁begin｜>",
  separator: "<｜tool▁sep｜>",
  callEnd: "<｜tool▁call▁end｜>",
  callsEnd: "<｜tool▁calls▁end｜>",
};

export function* readHermes(scanner: Scanner, sink: CallSink): Steps<boolean> {
  if (!(yield* readCallObject(scanner, sink))) return false;
  yield* scanner.acceptAfterSpace("</tool_call>");
  return true;
}

/** With no marker to go by, an object that names none of the tools is an answer in JSON. */
export function* readLlama(scanner: Scanner, sink: CallSink, opener: string): Steps<boolean> {
  // The tag also comes before plain code, and is never text itself.
  scanner.recording = "";
  do {
    if (!(yield* readCallObject(scanner, sink, opener === ""))) return false;
    yield* scanner.acceptAfterSpace(";");
  } while ((yield* scanner.peek()) !== "");
  return true;
}

export function* readCallList(scanner: Scanner, sink: CallSink): Steps<boolean> {
  if (!(yield* scanner.acceptAfterSpace("["))) return false;
  do {
    if (!(yield* readCallObject(scanner, sink))) return false;
  } while (yield* scanner.acceptAfterSpace(","));
  yield* scanner.acceptAfterSpace("]");
  return true;
}

export function* readMistral(scanner: Scanner, sink: CallSink): Steps<boolean> {
  yield* scanner.space();
  const name = yield* scanner.run(NAME);
  if (name === "") return yield* readCallList(scanner, sink);
  if (yield* scanner.accept("[CALL_ID]")) yield* scanner.run(NAME);
  if (!(yield* scanner.accept("[ARGS]")) && (yield* scanner.peek()) !== "{") return false;
  yield* readCall(name, scanner, sink);
  return true;
}

/** V3.1 has the name before the separator. V3 has the word "function" there, and fences the arguments. */
export function* readDeepSeek(scanner: Scanner, sink: CallSink): Steps<boolean> {
  const { callBegin, separator, callEnd, callsEnd } = DEEPSEEK_MARKERS;
  if (!(yield* scanner.acceptAfterSpace(callBegin))) return false;
  do {
    const head = yield* scanner.run(NAME);
    if (head === "" || !(yield* scanner.accept(separator))) return false;
    const name = yield* scanner.run(NAME);
    const fenced = yield* scanner.acceptAfterSpace("```json");
    if ((yield* scanner.peek()) === "") return false;
    yield* readCall(name || head, scanner, sink);
    if (fenced) yield* scanner.acceptAfterSpace("```");
    yield* scanner.acceptAfterSpace(callEnd);
  } while (yield* scanner.acceptAfterSpace(callBegin));
  yield* scanner.acceptAfterSpace(callsEnd);
  return true;
}

function* readCall(name: string, scanner: Scanner, sink: CallSink): Steps {
  sink.open(name);
  yield* readArguments(scanner, sink.write);
  sink.close();
}

/** Some models write the arguments as a string that holds their JSON, or as null. */
function* readArguments(scanner: Scanner, write: (text: string) => void): Steps {
  yield* scanner.space();
  if (yield* scanner.accept("null")) return;
  if ((yield* scanner.peek()) === '"') write((yield* scanner.jsonString()) ?? "");
  else yield* scanner.jsonValue(write);
}

/** Reads {"name": …, "arguments": …} in either order. False if there was no name. */
function* readCallObject(scanner: Scanner, sink: CallSink, onlyKnownTools = false): Steps<boolean> {
  if (!(yield* scanner.acceptAfterSpace("{"))) return false;
  let opened = false;
  let early: string | undefined;
  const keep = (text: string): void => {
    early += text;
  };
  do {
    yield* scanner.space();
    const key = yield* scanner.jsonString();
    if (key === undefined || !(yield* scanner.acceptAfterSpace(":"))) break;
    yield* scanner.space();
    if (key === "name" && !opened) {
      const name = yield* scanner.jsonString();
      if (!name || (onlyKnownTools && !sink.toolNamed(name))) return false;
      opened = true;
      sink.open(name);
      sink.write(early ?? "");
    } else if ((key === "arguments" || key === "parameters") && early === undefined) {
      early = "";
      yield* readArguments(scanner, opened ? sink.write : keep);
    } else if (opened || key === "type" || key === "id") {
      yield* scanner.jsonValue(() => {});
    } else {
      return false;
    }
  } while (yield* scanner.acceptAfterSpace(","));
  if (!opened) return false;
  yield* scanner.acceptAfterSpace("}");
  sink.close();
  return true;
}
