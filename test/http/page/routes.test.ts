import { expect, test } from "vitest";
import { expectWholePage } from "../../support/page.js";
import { startApi } from "../harness.js";

test("the page and all that it loads need no key, and open nothing else", async () => {
  const api = await startApi({ apiKeys: ["key"] });
  await expectWholePage(api.url);
  for (const path of ["/v1/models", "/page/routes.js", "/page/..%2Froutes.js"]) {
    expect((await api.get(path)).status, path).toBe(401);
  }
});

test("the page's policy allows only the server's own files", async () => {
  const { headers } = await (await startApi()).get("/");
  const directives = headers.get("content-security-policy")?.split("; ") ?? [];
  expect(directives).toEqual(expect.arrayContaining(["default-src 'none'", "frame-ancestors 'none'"]));
  const sources = new Set(directives.flatMap((directive) => directive.split(" ").slice(1)));
  expect(sources).toEqual(new Set(["'none'", "'self'", "'script'"]));
});
