import { ApiError } from "./errors.js";
import { LIMITS } from "./limits.js";

const UTF8 = new TextDecoder("utf-8", { fatal: true });
const [QUOTE, BACKSLASH, OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY] = Buffer.from('"\\{}[]');

export function parseJsonBody(bytes: Buffer): unknown {
  checkComplexity(bytes);
  try {
    return JSON.parse(UTF8.decode(bytes));
  } catch (error) {
    throw new ApiError(400, `The body is not valid JSON in UTF-8: ${(error as Error).message}`);
  }
}

/** Refuses, before anything is built, a body that would hold up the event loop or overflow a recursive reader. */
function checkComplexity(bytes: Buffer): void {
  let depth = 0;
  let values = 0;
  for (let at = 0; at < bytes.length; at++) {
    const byte = bytes[at];
    if (byte === QUOTE) {
      at = closingQuote(bytes, at);
      values++;
    } else if (byte === OPEN_OBJECT || byte === OPEN_ARRAY) {
      if (++depth > LIMITS.nesting) throw new ApiError(400, `The body nests more than ${LIMITS.nesting} levels deep.`);
      values++;
    } else if (byte === CLOSE_OBJECT || byte === CLOSE_ARRAY) {
      depth--;
    }
    if (values > LIMITS.bodyValues) {
      throw new ApiError(400, `The body holds more than ${LIMITS.bodyValues} strings, objects and arrays.`);
    }
  }
}

function closingQuote(bytes: Buffer, opening: number): number {
  let at = opening + 1;
  while (at < bytes.length && bytes[at] !== QUOTE) at += bytes[at] === BACKSLASH ? 2 : 1;
  return at;
}
