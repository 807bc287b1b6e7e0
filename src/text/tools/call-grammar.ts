/** The grammar of calls, in the family's own spelling. */

import { isJsonObject, type JsonObject } from "../../checkpoint/json.js";
import type { Grammar } from "../../grammar/grammar.js";
import type { ToolFormat } from "./formats.js";
import { hasOnly, isFreeText, textChoices } from "./parameter-types.js";

export interface CallableTool {
  name: string;
  parameters?: JsonObject | null;
  /** The request field that holds the parameters. */
  field: string;
}

const NO_PARAMETERS = { properties: {}, additionalProperties: false };

const sequence = (...parts: Grammar[]): Grammar => ({ kind: "sequence", parts });
const text = (text: string): Grammar => ({ kind: "text", text });

export function callGrammar(format: ToolFormat, tools: readonly CallableTool[], parallel: boolean): Grammar {
  const { open, before, after, between, close } = format.layout;
  const spell = (spelling: string): Grammar => withMarkers(spelling, format.markers);
  const options = tools.map(({ name, parameters, field }) => {
    const schema = { type: "object", ...(parameters ?? NO_PARAMETERS) };
    const tagged = format.xmlArguments && xmlParameters(schema, field);
    // Tagged parameters bring their own line breaks, since there may be none of them.
    if (tagged) return sequence(spell(before(name)), tagged, spell(after.trimStart()));
    return sequence(spell(before(name)), { kind: "json", schema, field }, spell(after));
  });
  const call: Grammar = { kind: "choice", options };
  if (!parallel || between === undefined) return sequence(spell(open), call, spell(close));
  return sequence(spell(open), call, { kind: "repeat", part: sequence(spell(between), call), min: 0 }, spell(close));
}

/** Free text, and then perhaps calls. */
export function optionalCalls({ openers }: ToolFormat, calls: Grammar): Grammar {
  return sequence({ kind: "without", marker: openers[0] }, { kind: "repeat", part: calls, min: 0, max: 1 });
}

function withMarkers(spelling: string, markers: readonly string[]): Grammar {
  const marker = markers.find((candidate) => spelling.includes(candidate));
  if (marker === undefined) return text(spelling);
  const at = spelling.indexOf(marker);
  const [head, tail] = [spelling.slice(0, at), spelling.slice(at + marker.length)];
  return sequence(withMarkers(head, markers), { kind: "marker", text: marker }, withMarkers(tail, markers));
}

/** Undefined unless the schema is just a list of properties. Any other is written as one JSON object. */
function xmlParameters(schema: JsonObject, field: string): Grammar | undefined {
  const { type, properties, required = [], $defs, definitions } = schema;
  const keywords = ["type", "properties", "required", "additionalProperties", "$defs", "definitions"];
  if (type !== "object" || !hasOnly(schema, keywords) || !isJsonObject(properties) || !Array.isArray(required)) return;
  if (!required.every((name) => typeof name === "string" && Object.hasOwn(properties, name))) return;
  if (Object.keys(properties).some((name) => name.includes(">"))) return;
  if (/"\$ref":"(?!#\/(\$defs|definitions)\/)/.test(JSON.stringify(schema))) return;
  const shared = { ...(isJsonObject($defs) && { $defs }), ...(isJsonObject(definitions) && { definitions }) };
  const parameters = Object.entries(properties).map(([name, property]): Grammar => {
    const value = xmlValue(property, shared, field);
    const part = sequence(text(`<parameter=${name}>\n`), value, text("\n"));
    return required.includes(name) ? part : { kind: "repeat", part, min: 0, max: 1 };
  });
  return sequence(...parameters);
}

/** A string with conditions on it is written in quotes, where the JSON grammar can enforce them. */
function xmlValue(schema: unknown, definitions: JsonObject, field: string): Grammar {
  if (isFreeText(schema)) return { kind: "until", marker: "</parameter>" };
  const choices = textChoices(schema);
  const value: Grammar = choices
    ? { kind: "choice", options: choices.map(text) }
    : { kind: "json", schema: isJsonObject(schema) ? { ...schema, ...definitions } : schema, field };
  return sequence(value, text("\n</parameter>"));
}
