import { once } from "node:events";
import { expect, onTestFinished, test, vi } from "vitest";
import type { Constraint } from "../../src/engine/api.js";
import { MaskChannel } from "../../src/engine/mask-channel.js";
import type { Grammar } from "../../src/grammar/grammar.js";
import { GrammarPool, type PoolOptions } from "../../src/grammar/pool.js";
import { GrammarThread } from "../../src/grammar/thread.js";
import { hasBit } from "../../src/grammar/token-table.js";
import { maskWords } from "../../src/program/step-layout.js";
import { END, json, TOKENS, table } from "./support.js";

const PATIENCE = { timeout: 30_000, interval: 5 };
/** Each mask takes longer than the one before. */
const AMBIGUOUS: Grammar = { kind: "ebnf", source: 'root ::= root root | "a"', field: "grammar" };
const ABC: Grammar = { kind: "text", text: "abc" };
const [A, B, C] = Buffer.from("abc");

/** Its unions multiply, so it takes far longer than any deadline here. */
const SLOW_SCHEMA = json({
  allOf: Array.from({ length: 40 }, (_, index) => ({
    anyOf: [{ const: index }, { const: -index - 1 }],
    title: "x".repeat(1e5),
  })),
});

function useFakeTimers() {
  vi.useFakeTimers({ toFake: ["setTimeout", "clearTimeout", "setInterval", "clearInterval"] });
  onTestFinished(() => void vi.useRealTimers());
}

function createPool(options: Partial<PoolOptions>) {
  const pool = new GrammarPool(table, options);
  onTestFinished(() => pool.close());
  return pool;
}

function follow(constraint: Constraint) {
  const channel = MaskChannel.create(4000, maskWords(TOKENS.length), new Int32Array(new SharedArrayBuffer(4)));
  constraint.follow(channel, { minTokens: 0, stopTokens: [END] });
  const allowed = async () => {
    await expect.poll(() => channel.hasMask(channel.posted), PATIENCE).toBe(true);
    return TOKENS.filter((token) => token <= END && hasBit(channel.memory.mask, token));
  };
  return { channel, allowed, draw: (token: number) => channel.post(channel.posted, token) };
}

test("sequences of one grammar go their own ways, also after it has left the cache", async () => {
  const pool = createPool({ threads: 1 });
  const constraint = await pool.compile(ABC, [END]);
  const first = follow(constraint);
  expect(await first.allowed()).toEqual([A]);
  for (let other = 0; other < 33; other++) await pool.compile({ kind: "text", text: `${other}` }, [END]);
  const second = follow(constraint);
  first.draw(A);
  expect([await first.allowed(), await second.allowed()]).toEqual([[B], [A]]);
  second.draw(C);
  await expect.poll(() => second.channel.failed, PATIENCE).toBe(true);
  first.draw(B);
  expect(await first.allowed()).toEqual([C]);
});

test("a crowd gets a copy of its grammar on another thread, and does not wait for it", async () => {
  const constraint = await createPool({ threads: 2 }).compile(ABC, [END]);
  const copy = vi.spyOn(GrammarThread.prototype, "compile").mockReturnValue(new Promise(() => {}));
  onTestFinished(() => copy.mockRestore());
  const crowd = Array.from({ length: 100 }, () => follow(constraint));
  for (const sequence of crowd) expect(await sequence.allowed()).toEqual([A]);
  expect(copy.mock.contexts).toMatchObject([{ followed: 0 }]);
});

test.each([
  ["a text", ABC, "ab", [C]],
  ["a counted string", json({ type: "string", maxLength: 9 }), '"123456789', [34]],
])("a crowd within %s spreads over the copy once it is ready", async (_, grammar, start, next) => {
  const constraint = await createPool({ threads: 2 }).compile(grammar, [END]);
  const compile = vi.spyOn(GrammarThread.prototype, "compile");
  onTestFinished(() => compile.mockRestore());
  const crowd = Array.from({ length: 100 }, () => follow(constraint));
  await compile.mock.results[0].value;
  for (const token of Buffer.from(start)) {
    await Promise.all(crowd.map(({ allowed }) => allowed()));
    for (const { draw } of crowd) draw(token);
  }
  for (const { allowed } of crowd) expect(await allowed()).toEqual(next);
  expect((compile.mock.contexts[0] as GrammarThread).followed).toBeGreaterThanOrEqual(32);
});

test("a compilation past its deadline is refused, and the sequences on its thread go on", async () => {
  const pool = createPool({ threads: 1 });
  const bystander = follow(await pool.compile(ABC, [END]));
  await bystander.allowed();
  bystander.draw(A);
  useFakeTimers();
  const compilation = pool.compile(SLOW_SCHEMA, [END]);
  vi.advanceTimersByTime(20_000);
  await expect(compilation).rejects.toThrow("did not compile within 20 s");
  bystander.draw(B);
  expect(await bystander.allowed()).toEqual([C]);
});

test("when a thread dies, its sequences and its grammars go on in another", async () => {
  const started = once(process, "worker");
  const constraint = await createPool({ threads: 1 }).compile(ABC, [END]);
  const running = follow(constraint);
  await running.allowed();
  await (await started)[0].terminate();
  running.draw(A);
  expect([await running.allowed(), await follow(constraint).allowed()]).toEqual([[B], [A]]);
});

test("a compilation takes an idle thread, and delays no masks", async () => {
  const pool = createPool({ threads: 2 });
  const bystander = follow(await pool.compile(ABC, [END]));
  await bystander.allowed();
  let settled = false;
  pool.compile(SLOW_SCHEMA, [END]).catch(() => (settled = true));
  bystander.draw(A);
  expect([await bystander.allowed(), settled]).toEqual([[B], false]);
});

test("slow masks delay no other grammar, even one that was compiled on their thread", async () => {
  const pool = createPool({ threads: 2, maskMs: 1e6 });
  const quick = await pool.compile(ABC, [END]);
  const slow = follow(await pool.compile(AMBIGUOUS, [END]));
  for (let count = 0; count < 3000; count++) slow.draw(A);
  expect([await follow(quick).allowed(), slow.channel.hasMask(3000)]).toEqual([[A], false]);
});

test("a mask past its deadline fails its own sequence alone", async () => {
  useFakeTimers();
  const pool = createPool({ threads: 1, compileMs: 2e9, maskMs: 1e5 });
  const bystander = follow(await pool.compile(ABC, [END]));
  const ambiguous = follow(await pool.compile(AMBIGUOUS, [END]));
  await Promise.all([bystander.allowed(), ambiguous.allowed()]);
  for (let count = 0; count < 3000; count++) ambiguous.draw(A);
  const failsInTime = () => vi.advanceTimersByTime(2e5) && ambiguous.channel.failed;
  await expect.poll(failsInTime, PATIENCE).toBe(true);
  bystander.draw(A);
  expect(await bystander.allowed()).toEqual([B]);
});
