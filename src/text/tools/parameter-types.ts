/** What a tool's schema says about parameters that are written as bare text. */

import { isJsonObject, type JsonObject } from "../../checkpoint/json.js";

const ANNOTATIONS = ["title", "description", "default", "examples", "$comment", "$schema", "deprecated"];

export function hasOnly(schema: JsonObject, keywords: string[]): boolean {
  return Object.keys(schema).every((key) => keywords.includes(key) || ANNOTATIONS.includes(key));
}

export function jsonType(value: unknown): string {
  if (value === null) return "null";
  return Array.isArray(value) ? "array" : typeof value;
}

function memberOf(container: unknown, key: string): unknown {
  return isJsonObject(container) && Object.hasOwn(container, key) ? container[key] : undefined;
}

export function parameterSchema(root: unknown, name: string): unknown {
  return memberOf(memberOf(root, "properties"), name);
}

/** The JSON types that a value may have, with integers as numbers. Empty if the schema does not say. */
export function typesOf(schema: unknown, root: unknown): Set<string> {
  const types = new Set<string>();
  // A set visits what is added to it during the loop, once each, so references may form cycles.
  const reached = new Set([schema]);
  for (const next of reached) {
    if (!isJsonObject(next)) continue;
    for (const type of [next.type].flat())
      if (typeof type === "string") types.add(type === "integer" ? "number" : type);
    if (Array.isArray(next.enum)) for (const value of next.enum) types.add(jsonType(value));
    if ("const" in next) types.add(jsonType(next.const));
    for (const branch of [next.anyOf, next.oneOf, next.allOf].flat()) reached.add(branch);
    if (typeof next.$ref === "string") reached.add(next.$ref.split("/").slice(1).reduce(memberOf, root));
  }
  return types;
}

/** Every string fits, and at most null besides. */
export function isFreeText(schema: unknown): boolean {
  if (!isJsonObject(schema)) return false;
  const branches = Array.isArray(schema.anyOf) && hasOnly(schema, ["anyOf"]) ? schema.anyOf : [schema];
  if (!branches.every((branch) => isJsonObject(branch) && "type" in branch && hasOnly(branch, ["type"]))) return false;
  return isTextOrNull(typesOf(schema, schema));
}

export function isTextOrNull(types: Set<string>): boolean {
  return types.has("string") && types.size === (types.has("null") ? 2 : 1);
}

/** The strings that an enum allows, if it allows nothing else and each can be written bare. */
export function textChoices(schema: unknown): string[] | undefined {
  if (!isJsonObject(schema) || !hasOnly(schema, ["type", "enum"]) || (schema.type ?? "string") !== "string") return;
  const choices = Array.isArray(schema.enum) ? schema.enum : [];
  const bare = choices.length > 0 && choices.every((choice) => typeof choice === "string" && !choice.includes("<"));
  return bare ? choices : undefined;
}
