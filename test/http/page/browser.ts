import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { type BrowserContextOptions, chromium } from "playwright-core";
import { afterAll, expect, onTestFinished } from "vitest";

const executablePath =
  process.env.CHROMIUM ??
  process.env.PATH?.split(delimiter)
    .map((folder) => join(folder, "chromium"))
    .find((path) => existsSync(path));
if (!executablePath) throw new Error("These tests need chromium on PATH, or its path in CHROMIUM.");

const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
afterAll(() => browser.close());

/** Opens the chat page for one test, which fails if a script throws, breaks the policy or calls another origin. */
export async function openPage(url: string, options: BrowserContextOptions = {}) {
  const context = await browser.newContext(options);
  const page = await context.newPage();
  const faults: string[] = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (line) => /Content Security Policy|Trusted/.test(line.text()) && faults.push(line.text()));
  page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
  onTestFinished(async () => {
    await context.close();
    expect(faults).toEqual([]);
  });
  await page.goto(url);

  const draft = page.getByRole("textbox", { name: "Message" });
  return {
    page,
    draft,
    alert: page.getByRole("alert"),
    answer: page.locator(".reply > .markdown").last(),
    figures: page.locator(".figures").last(),
    button: (name: string) => page.getByRole("button", { name, exact: true }),
    async ask(question: string) {
      await draft.fill(question);
      await draft.press("Enter");
    },
    /** Resolves once that many replies have ended. */
    replies: (count: number) =>
      page
        .locator("article[aria-busy=false]")
        .nth(count - 1)
        .waitFor(),
  };
}
