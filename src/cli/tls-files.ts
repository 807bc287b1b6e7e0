import { readFileSync } from "node:fs";
import { createSecureContext } from "node:tls";
import { UserError } from "../errors.js";
import type { HttpServerOptions } from "../http/server.js";

/** Tries them at once, so that a bad pair fails before a long load. */
export function readTlsFiles(keyFile: string, certFile: string): HttpServerOptions["tls"] {
  try {
    const files = { key: readFileSync(keyFile), cert: readFileSync(certFile) };
    createSecureContext(files);
    return files;
  } catch (error) {
    throw new UserError(
      `Cannot use ${keyFile} and ${certFile} for TLS (${(error as Error).message}). ` +
        "Give --ssl-keyfile a key with no passphrase, and --ssl-certfile its certificate, both in PEM.",
    );
  }
}
