import type { IncomingMessage } from "node:http";
import { JsonError, readJson } from "../text/json-reader.js";
import { paced } from "../text/pacing.js";
import type { Admission } from "./admission.js";
import { ApiError } from "./errors.js";
import type { Exchange } from "./exchange.js";
import { LIMITS } from "./limits.js";

const TOO_LARGE = new ApiError(413, `The body is larger than ${LIMITS.bodyBytes} bytes.`);
const NOT_UTF8 = new ApiError(400, "The body is not valid UTF-8.");

/** Decodes the body as it arrives and parses it in slices, so that a large one holds up no other request. */
export async function readJsonBody(
  upload: IncomingMessage,
  exchange: Exchange,
  admission: Admission,
): Promise<unknown> {
  if (Number(upload.headers["content-length"]) > LIMITS.bodyBytes) throw TOO_LARGE;
  const decoder = new TextDecoder("utf-8", { fatal: true });
  let text = "";
  try {
    // The connection outlives a refusal, so that a client that is still sending gets the reason.
    for await (const bytes of upload.iterator({ destroyOnReturn: false })) {
      if (exchange.bodyBytes + bytes.length > LIMITS.bodyBytes) throw TOO_LARGE;
      admission.holdBytes(exchange, bytes.length);
      text += decoder.decode(bytes, { stream: true });
    }
    text += decoder.decode();
    const limits = { nesting: LIMITS.nesting, values: LIMITS.bodyValues };
    return text === "" ? undefined : await paced(readJson(text, limits), () => exchange.throwIfInterrupted());
  } catch (error) {
    upload.resume();
    if (error instanceof JsonError) throw new ApiError(400, `The body ${error.message}.`);
    if ((error as NodeJS.ErrnoException).code === "ERR_ENCODING_INVALID_ENCODED_DATA") throw NOT_UTF8;
    throw upload.errored ? new ApiError(400, "The body was cut off.") : error;
  }
}
