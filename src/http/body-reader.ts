import { Ajv, type ErrorObject, type ValidateFunction } from "ajv";
import { ApiError, badField } from "./errors.js";

/** Maps each field that would change the output, and is not supported, to a test for the values that would not. */
export type UnsupportedFields = Record<string, (value: unknown) => boolean>;

export const never = (): boolean => false;
export const isEmpty = (value: unknown): boolean => value === "" || (Array.isArray(value) && value.length === 0);

const ajv = new Ajv({ allowUnionTypes: true, meta: false, validateSchema: false, code: { optimize: false } });

/** A reader for request bodies, compiled at its first use. It takes a null field as absent, and leaves unknown fields alone. */
export function bodyReader<Body>(schema: object, unsupported: UnsupportedFields = {}): (body: unknown) => Body {
  let validate: ValidateFunction<Body> | undefined;
  return (body) => {
    if (typeof body !== "object" || body === null || Array.isArray(body)) {
      throw new ApiError(400, "The body must be a JSON object.");
    }
    const fields = body as Record<string, unknown>;
    for (const name in fields) {
      if (fields[name] === null) fields[name] = undefined;
      else if (Object.hasOwn(unsupported, name) && !unsupported[name](fields[name])) throw notSupported(name);
    }
    validate ??= ajv.compile<Body>(schema);
    if (validate(body)) return body;
    throw explain((validate.errors as ErrorObject[])[0]);
  };
}

/** For members that only some types of an item must have, which a schema would report obscurely. */
export function required<Value>(value: Value | null | undefined, field: string): Value {
  if (value === undefined || value === null) throw badField(field, "is required");
  return value;
}

export function notSupported(field: string): ApiError {
  return badField(field, "is not supported by this server");
}

function explain({ instancePath, keyword, params, message = "is not valid" }: ErrorObject): ApiError {
  const path = keyword === "required" ? `${instancePath}/${params.missingProperty}` : instancePath;
  const field = path
    .replace(/\/(\d+)(?=\/|$)/g, "[$1]")
    .replaceAll("/", ".")
    .slice(1);
  if (keyword === "required") return badField(field, "is required");
  if (keyword === "enum") return badField(field, `must be one of: ${params.allowedValues.map(String).join(", ")}`);
  if (keyword === "type") return badField(field, `must be of type ${[params.type].flat().join(" or ")}`);
  return badField(field, message.replace("NOT", "not"));
}
