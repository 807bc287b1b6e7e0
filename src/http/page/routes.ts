import { readFile } from "node:fs/promises";
import type { FastifyInstance } from "fastify";

/** Both src/ and dist/ hold this file at the same depth. */
const ROOT = new URL("../../../", import.meta.url);
const MODULES = ["api", "dom", "main", "markdown", "meter", "settings", "turn"];
const LIBRARIES = ["eventsource-parser", "marked"];

const inStatic = (name: string): URL => new URL(`src/http/page/static/${name}`, ROOT);
const inBrowser = (name: string): URL => new URL(`dist/http/page/browser/${name}.js`, ROOT);

/** Nothing loads from or goes to another origin, no inline code runs, and no script may parse a string as HTML. */
const POLICY = [
  "default-src 'none'",
  "script-src 'self'",
  "style-src 'self'",
  "img-src 'self'",
  "connect-src 'self'",
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
  "require-trusted-types-for 'script'",
  "trusted-types 'none'",
].join("; ");

const HEADERS = {
  "content-security-policy": POLICY,
  "x-content-type-options": "nosniff",
  "referrer-policy": "no-referrer",
  "cache-control": "no-cache",
};

/** Serves the chat page. Its files hold nothing about this server, so they need no key. */
export function addPageRoutes(app: FastifyInstance): void {
  const serve = (url: string, type: string, locate: () => URL): void => {
    app.get(url, { config: { probe: true } }, async (_request, reply) => {
      const content = await readFile(locate());
      return reply.headers(HEADERS).type(`${type}; charset=utf-8`).send(content);
    });
  };
  serve("/", "text/html", () => inStatic("index.html"));
  serve("/page/style.css", "text/css", () => inStatic("style.css"));
  serve("/page/icon.svg", "image/svg+xml", () => inStatic("icon.svg"));
  for (const name of MODULES) serve(`/page/${name}.js`, "text/javascript", () => inBrowser(name));
  for (const name of LIBRARIES) serve(`/page/${name}.js`, "text/javascript", () => new URL(import.meta.resolve(name)));
}
