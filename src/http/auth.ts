import { createHash, timingSafeEqual } from "node:crypto";
import type { FastifyInstance } from "fastify";
import { ApiError } from "./errors.js";

declare module "fastify" {
  interface FastifyContextConfig {
    /** For probes, scrapers and the chat page's files: needs no key, and is logged only at debug level. */
    probe?: boolean;
  }
}

const UNAUTHORIZED = new ApiError(401, "A valid API key is required, as `Authorization: Bearer KEY` or `x-api-key`.");

/** Closes every route that is not a probe, unknown ones included, before its body is read. */
export function requireApiKey(app: FastifyInstance, apiKeys: readonly string[]): void {
  const digests = apiKeys.map(digest);
  const isKey = (offered: unknown): boolean => {
    if (typeof offered !== "string" || offered === "") return false;
    const candidate = digest(offered);
    return digests.filter((known) => timingSafeEqual(known, candidate)).length > 0;
  };
  app.addHook("onRequest", ({ routeOptions, headers }, reply, done) => {
    const bearer = /^Bearer +(.*)$/i.exec(headers.authorization ?? "")?.[1];
    if (routeOptions.config.probe || isKey(bearer) || isKey(headers["x-api-key"])) return done();
    reply.header("www-authenticate", "Bearer");
    done(UNAUTHORIZED);
  });
}

/** Digests are all of one length, so comparing them does not give away a key's. */
function digest(key: string): Buffer {
  return createHash("sha256").update(key).digest();
}
