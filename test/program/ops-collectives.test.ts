import { once } from "node:events";
import { Worker } from "node:worker_threads";
import { describe, expect, test } from "vitest";
import { randomTensor } from "../../src/bench/kernels/random.js";
import { loadAddon } from "../../src/program/addon.js";
import { decodeStep } from "../../src/program/build-step.js";
import type { Op } from "../../src/program/ops.js";
import { denseTensor } from "../../src/program/tensors.js";
import { rounded, rowOf, valuesOf } from "./ops/numbers.js";
import { cpuTargets, LIMITS } from "./ops/targets.js";

interface Job {
  op: Op;
  input: Uint8Array;
  outputBytes: number;
  step: Int32Array;
  rounds: number;
}

function makeGroup(size: number, kernels?: string, sockets?: Int32Array[]) {
  const state = new Uint8Array(new SharedArrayBuffer(loadAddon().groupStateBytes));
  const abort = new Int32Array(new SharedArrayBuffer(4));
  const start = async (rank: number, job: Job) => {
    const options = {
      kind: "cpu",
      limits: LIMITS,
      threads: 2,
      kernels,
      groups: { tensor: { rank, size, state, sockets: sockets?.[rank] } },
      abort,
    };
    const worker = new Worker(new URL("ops/rank-worker.js", import.meta.url), { workerData: { options, ...job } });
    let outcome: { bytes?: Uint8Array; error?: string } = {};
    worker.on("message", (message) => {
      outcome = message;
    });
    await once(worker, "exit");
    return outcome;
  };
  return { start, abort: () => Atomics.store(abort, 0, 1) };
}

function expectSame(bytes: Uint8Array | undefined, dtype: "bf16" | "f32", expected: Float32Array) {
  const values = valuesOf({ dtype, bytes: bytes ?? new Uint8Array() });
  expect(values.length).toBe(expected.length);
  expect(values.findIndex((value, index) => value !== expected[index])).toBe(-1);
}

describe.each(cpuTargets())("allReduce with $name kernels", ({ options }) => {
  // The larger tensor takes several exchanges.
  test.each([
    { dtype: "bf16", size: 3, rows: 700, columns: 584 },
    { dtype: "f32", size: 4, rows: 4, columns: 36 },
  ] as const)("sums $size ranks' live $dtype rows in FP32, in rank order", async ({ dtype, size, rows, columns }) => {
    const inputs = Array.from({ length: size }, (_, rank) => randomTensor(dtype, rows, columns, rank));
    const group = makeGroup(size, options.kernels);
    const op: Op = { op: "allReduce", group: "tensor", tensor: denseTensor(0, dtype, rows, columns) };
    const job = { op, outputBytes: 0, step: decodeStep(rows - 1), rounds: 20 };
    const outcomes = await Promise.all(inputs.map(({ bytes }, rank) => group.start(rank, { ...job, input: bytes })));
    const addends = inputs.map(valuesOf);
    const sums = rounded(
      dtype,
      addends.reduce((total, values) => total.map((sum, index) => sum + values[index])),
    );
    for (const [rank, { bytes, error }] of outcomes.entries()) {
      expect(error).toBeUndefined();
      sums.set(rowOf(inputs[rank], rows - 1), (rows - 1) * columns);
      expectSame(bytes, dtype, sums);
    }
  });
});

test.each([44, 100_000])("allGather sets three ranks' live rows of %i side by side", async (columns) => {
  const inputs = [0, 1, 2].map((rank) => randomTensor("f32", 3, columns, rank));
  const inputBytes = inputs[0].bytes.length;
  const output = denseTensor(0, "f32", 3, 3 * columns, inputBytes);
  const op: Op = { op: "allGather", group: "tensor", input: denseTensor(0, "f32", 3, columns), output };
  const job = { op, outputBytes: 3 * inputBytes, step: decodeStep(5, 2), rounds: 3 };
  const group = makeGroup(3);
  const outcomes = await Promise.all(inputs.map(({ bytes }, rank) => group.start(rank, { ...job, input: bytes })));
  const expected = new Float32Array(9 * columns);
  for (const row of [0, 1]) {
    for (const [rank, input] of inputs.entries()) expected.set(rowOf(input, row), (3 * row + rank) * columns);
  }
  for (const { bytes } of outcomes) expectSame(bytes?.subarray(inputBytes), "f32", expected);
});

describe("over sockets", () => {
  const [rows, columns] = [700, 584];
  const inputs = [0, 1].map((rank) => randomTensor("f32", rows, columns, rank));
  const tensor = denseTensor(0, "f32", rows, columns);
  const [first, second] = inputs.map(valuesOf);
  const live = (rows - 1) * columns;

  // Each rank has more to send than a socket holds.
  function runPair(opOf: (rank: number) => Op) {
    const [a, b] = loadAddon().createSocketPair();
    const group = makeGroup(2, undefined, [Int32Array.of(0, a), Int32Array.of(b, 0)]);
    const job = { outputBytes: 0, step: decodeStep(rows - 1), rounds: 3 };
    return Promise.all(inputs.map(({ bytes }, rank) => group.start(rank, { ...job, op: opOf(rank), input: bytes })));
  }

  test("a receive gets the live rows of the matching send", async () => {
    const op = (rank: number): Op => ({ op: rank ? "receive" : "send", group: "tensor", peer: 1 - rank, tensor });
    const expected = second.map((value, index) => (index < live ? first[index] : value));
    expectSame((await runPair(op))[1].bytes, "f32", expected);
  });

  test("an all-reduce sums them", async () => {
    const [, { bytes }] = await runPair(() => ({ op: "allReduce", group: "tensor", tensor }));
    expectSame(
      bytes,
      "f32",
      second.map((value, index) => (index < live ? first[index] + value : value)),
    );
  });

  test("a peer outside the group is refused", async () => {
    for (const { error } of await runPair((rank) => ({ op: "send", group: "tensor", peer: 2 * rank, tensor }))) {
      expect(error).toMatch(/the group has no other rank/);
    }
  });
});

describe("the abort word", () => {
  const op: Op = { op: "allReduce", group: "tensor", tensor: denseTensor(0, "f32", 1, 4) };
  const job = { op, input: new Uint8Array(16), outputBytes: 0, step: decodeStep(1) };

  test("frees a rank whose peer never joins", async () => {
    const group = makeGroup(2);
    const waiting = group.start(0, { ...job, rounds: 1 });
    group.abort();
    expect((await waiting).error).toMatch(/aborted while waiting for the other ranks/);
  });

  test("frees a rank whose peer has gone", async () => {
    const group = makeGroup(2);
    const waiting = group.start(0, { ...job, rounds: 2 });
    expect((await group.start(1, { ...job, rounds: 1 })).error).toBeUndefined();
    group.abort();
    expect((await waiting).error).toMatch(/aborted while waiting for the other ranks/);
  });
});
