import type { BrowserContextOptions, Locator } from "playwright-core";
import { expect, test } from "vitest";
import type { HttpServerOptions } from "../../../src/http/server.js";
import { bytesOf, loadFiles, TURN_END } from "../../text/folders.js";
import { startApi, until } from "../harness.js";
import { openPage } from "./browser.js";

const TEMPLATE = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}";

/** The page, on a server whose model always says `reply`, a byte a token. */
async function start(reply: string, server: Partial<HttpServerOptions> = {}, browser: BrowserContextOptions = {}) {
  const text = await loadFiles({}, { chatTemplate: TEMPLATE });
  const api = await startApi({ text, ...server }, { maxModelLength: 32_768 });
  const { engine } = api;
  engine.script = [...bytesOf(reply), TURN_END];
  return {
    api,
    engine,
    ...(await openPage(api.url, browser)),
    lastPrompt: () => Buffer.from([...engine.requests[engine.requests.length - 1].prompt]).toString(),
    /** For a paused engine. */
    async generate(tokens: number) {
      await until(() => expect(engine.open.size).toBe(1));
      for (let count = 0; count < tokens; count++) engine.step();
    },
  };
}

const shows = (locator: Locator, text: string | RegExp) =>
  until(async () => expect(await locator.textContent()).toMatch(text));
const hasFocus = (locator: Locator) => locator.evaluate((element) => element === document.activeElement);

test("a reply streams in with live figures, and the next question carries the conversation", async () => {
  const chat = await start("Café 🙂 ok");
  await shows(chat.page.locator("#model"), "acme/tiny");
  chat.engine.paused = true;
  await chat.ask("One");
  await shows(chat.figures, "Waiting");
  await chat.generate(1);
  await shows(chat.figures, /^\d+ ms to first token · 1 token$/);
  await chat.generate(4);
  await shows(chat.answer, /^Café$/);
  await shows(chat.figures, /^[\d.]+ tok\/s · \d+ ms to first token · 5 tokens$/);
  chat.engine.resume();
  await chat.replies(1);
  expect(await chat.answer.textContent()).toBe("Café 🙂 ok");

  await chat.ask("Two");
  await chat.replies(2);
  expect(chat.lastPrompt()).toBe("[user]One[assistant]Café 🙂 ok[user]Two");
  await chat.page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
  await chat.button("Copy").last().click();
  await chat.button("Copied").waitFor();
  expect(await chat.page.evaluate(() => navigator.clipboard.readText())).toBe("Café 🙂 ok");
});

test.each(["Stop", "Escape"])("%s frees the server and keeps what has arrived", async (how) => {
  const chat = await start("abcdef");
  chat.engine.paused = true;
  await chat.ask("One");
  await chat.generate(3);
  await shows(chat.answer, "abc");
  await (how === "Stop" ? chat.button("Stop").click() : chat.page.keyboard.press(how));
  await until(() => expect(chat.engine.open.size).toBe(0));
  await shows(chat.figures, /3 tokens · stopped$/);
  expect([await chat.alert.count(), await hasFocus(chat.draft)]).toEqual([0, true]);

  chat.engine.resume();
  await chat.ask("Two");
  await chat.replies(2);
  expect(chat.lastPrompt()).toBe("[user]One[assistant]abc[user]Two");
});

test("a new chat ends the running reply and forgets the old one", async () => {
  const chat = await start("abcdef");
  await chat.ask("One");
  await chat.replies(1);
  chat.engine.paused = true;
  await chat.ask("Two");
  await chat.generate(2);
  await shows(chat.answer, "ab");
  await chat.button("New chat").click();
  await until(() => expect(chat.engine.open.size).toBe(0));
  chat.engine.resume();
  await chat.ask("Three");
  await chat.replies(1);
  expect([chat.lastPrompt(), await chat.page.locator("article").count()]).toEqual(["[user]Three", 1]);
});

test("Enter sends, Shift+Enter adds a line, and a blank message is not sent", async () => {
  const { page, engine, lastPrompt, replies } = await start("ok");
  for (const key of ["Enter", "a", "Shift+Enter", "b", "Enter"]) await page.keyboard.press(key);
  await replies(1);
  expect([engine.requests.length, lastPrompt()]).toEqual([1, "[user]a\nb"]);
});

test("settings reach the engine and outlast a reload; a wrong one is pointed at", async () => {
  const { page, engine, ask, replies, lastPrompt, figures, button } = await start("abcdef");
  const settings = {
    Temperature: "0.25",
    "Max tokens": "4",
    "Top-p": "0.5",
    "Top-k": "7",
    "Repetition penalty": "1.5",
  };
  for (const [label, value] of Object.entries({ ...settings, "System prompt": "Be brief." })) {
    await page.getByLabel(label).fill(value);
  }
  await page.reload();
  await ask("One");
  await replies(1);
  expect(lastPrompt()).toBe("[system]Be brief.[user]One");
  const sampling = { temperature: 0.25, topP: 0.5, topK: 7, repetitionPenalty: 1.5 };
  expect(engine.requests[0]).toMatchObject({ maxTokens: 4, sampling });
  expect(await figures.textContent()).toMatch(/4 tokens · cut off at the token limit$/);

  await page.getByLabel("Top-p").fill("3");
  await button("Settings").click();
  await ask("Two");
  expect([await hasFocus(page.getByLabel("Top-p")), await page.locator("article").count()]).toEqual([true, 1]);
});

test("reasoning is folded away, opens by keyboard, and is not sent back", async () => {
  const text = await loadFiles({}, { chatTemplate: `{# <think></think> #}${TEMPLATE}` });
  const chat = await start("<think>Let me see.</think>Four.", { text });
  await chat.ask("One");
  await chat.replies(1);
  const reasoning = chat.page.getByText("Let me see.");
  expect([await chat.answer.textContent(), await reasoning.isVisible()]).toEqual(["Four.", false]);
  await chat.page.getByText("Reasoning", { exact: true }).press("Enter");
  await reasoning.waitFor();
  await chat.ask("Two");
  await chat.replies(2);
  expect(chat.lastPrompt()).toBe("[user]One[assistant]Four.[user]Two");
});

test("HTML, images and script links stay text, wherever they come from", async () => {
  const lines = [
    "<script>document.title = 'ran'</script>",
    "Inline <img src=x onerror=\"document.title = 'ran'\"> and <b>bold</b> &lt;",
    "![picture](/health) [link](javascript:document.title='ran') <javascript:void(0)>",
  ];
  const { page, ask, replies, answer } = await start(lines.join("\n\n"), { servedModelNames: ["<i>name</i>"] });
  await ask(lines[1]);
  await replies(1);
  expect(await answer.locator("*").allTextContents()).toEqual(lines);
  expect(await page.locator(".question").textContent()).toBe(lines[1]);
  expect([await page.locator("#model").textContent(), await page.title()]).toEqual(["<i>name</i>", "Octavo"]);
});

test("Markdown comes out right though it is drawn piece by piece", async () => {
  const blocks = ["# T", "**b** *i* `a<b` [l](http://127.0.0.1/)", "3. x\n4. y", "```js\n1 < 2\n```", "|h|\n|-|\n|c|"];
  const chat = await start(blocks.join("\n\n"));
  chat.engine.paused = true;
  await chat.ask("One");
  for (let tokens = 4; tokens < chat.engine.script.length; tokens += 4) {
    await chat.generate(4);
    await shows(chat.figures, ` ${tokens} tokens`);
  }
  chat.engine.resume();
  await chat.replies(1);
  expect(await chat.answer.innerHTML()).toBe(
    "<h2>T</h2><p><strong>b</strong> <em>i</em> <code>a&lt;b</code> " +
      '<a href="http://127.0.0.1/" target="_blank" rel="noreferrer">l</a></p>' +
      '<ol start="3"><li><span>x</span></li><li><span>y</span></li></ol><pre><code>1 &lt; 2</code></pre>' +
      "<table><tr><th>h</th></tr><tr><td>c</td></tr></table>",
  );
});

test("a reply nested too deeply for Markdown is shown as it is", async () => {
  const reply = `${"> ".repeat(15_000)}end`;
  const chat = await start(reply);
  chat.engine.tokensPerStep = 10_000;
  await chat.ask("One");
  await chat.replies(1);
  expect(await chat.answer.textContent()).toBe(reply);
});

test("the page loads without the key, asks for it, and uses it", async () => {
  const { page, alert, ask, replies, draft } = await start("ok", { apiKeys: ["sesame"] });
  const key = page.getByLabel("API key");
  await shows(alert, "This server needs an API key.");
  expect(await hasFocus(key)).toBe(true);
  await key.fill("wrong");
  await ask("One");
  await shows(alert, "The server refused this API key.");
  await until(async () => expect(await draft.inputValue()).toBe("One"));
  await key.fill(" sesame ");
  await key.press("Enter");
  await shows(page.locator("#model"), "acme/tiny");
  await draft.press("Enter");
  await replies(1);
  expect([await alert.count(), await page.evaluate(() => localStorage.length)]).toEqual([0, 0]);
});

test("a refusal, a failure in mid-stream and a stopped server are each explained, and lose nothing", async () => {
  const chat = await start("abcdef");
  const long = "x".repeat(40_000);
  await chat.ask(long);
  await shows(chat.alert, "maximum context length is 32768 tokens");
  expect([await chat.draft.inputValue(), await chat.page.locator("article").count()]).toEqual([long, 0]);

  chat.engine.paused = true;
  await chat.ask("One");
  await chat.generate(2);
  chat.engine.failOldest("The logits hold NaN");
  await shows(chat.alert, "The logits hold NaN");
  expect(await chat.answer.textContent()).toBe("ab");
  expect(await chat.figures.textContent()).toMatch(/interrupted$/);

  await chat.api.server.shutdown(0);
  await chat.ask("Two");
  await shows(chat.alert, "The server cannot be reached");
  expect(await chat.draft.inputValue()).toBe("Two");
});

test.each([
  [{ status: 502, body: "<h1>Bad Gateway</h1>" }, "HTTP status 502"],
  [{ body: 'data: {"choices":[{"delta":{"content":"a"}}]}\n\ndata: {"cho' }, "closed before the reply was complete"],
])("a proxy's fault is explained: %j", async (response, message) => {
  const { page, ask, alert } = await start("ok");
  await page.route("**/v1/chat/completions", (route) => route.fulfill(response));
  await ask("One");
  await shows(alert, message);
});

test("the view follows a long reply until the reader scrolls away", async () => {
  const chat = await start("line\n\n".repeat(200));
  const scroller = chat.page.locator("#scroller");
  chat.engine.paused = true;
  await chat.ask("One");
  await chat.generate(600);
  await shows(chat.figures, "600 tokens");
  const gap = await scroller.evaluate((box) => box.scrollHeight - box.clientHeight - box.scrollTop);
  expect(gap).toBeLessThan(2);
  await scroller.evaluate((box) => box.scrollTo(0, 100));
  chat.engine.resume();
  await chat.replies(1);
  expect(await scroller.evaluate((box) => box.scrollTop)).toBe(100);
});

test("nothing overflows a phone's screen", async () => {
  const wide = "w".repeat(200);
  const viewport = { width: 320, height: 640 };
  const chat = await start(`${wide}\n\n\`\`\`\n${wide}\n\`\`\``, { servedModelNames: [wide] }, { viewport });
  await chat.ask(wide);
  await chat.replies(1);
  await chat.button("Settings").click();
  for (const selector of ["html", "#scroller", "#settings"]) {
    expect(await chat.page.locator(selector).evaluate((box) => box.scrollWidth), selector).toBe(320);
  }
});

test("the theme follows the system unless one is chosen", async () => {
  const { page } = await start("ok", {}, { colorScheme: "dark" });
  const red = () => page.evaluate(() => Number(/\d+/.exec(getComputedStyle(document.body).backgroundColor)));
  expect(await red()).toBeLessThan(50);
  await page.getByLabel("Theme").selectOption("light");
  expect(await red()).toBe(255);
});
