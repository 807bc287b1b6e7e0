import { once } from "node:events";
import { existsSync, readdirSync } from "node:fs";
import { Worker } from "node:worker_threads";
import fc from "fast-check";
import { afterAll, describe, expect, test } from "vitest";
import { attentionData, placeAttention, reserveCache } from "../../src/bench/kernels/attention-case.js";
import { type LinearCase, linearData, placeLinear } from "../../src/bench/kernels/linear-case.js";
import { hostTensor, randomTensor } from "../../src/bench/kernels/random.js";
import { Testbed, wholePack } from "../../src/bench/kernels/testbed.js";
import { type DeviceOptions, loadAddon } from "../../src/program/addon.js";
import { buildStep, decodeStep, type StepSequence } from "../../src/program/build-step.js";
import type { EmbedOp, Op, SampleOp, SelectOutputsOp } from "../../src/program/ops.js";
import { HEADER_WORDS, Header, RESULT_WORDS, SequenceField } from "../../src/program/step-layout.js";
import { sliceColumns } from "../../src/program/tensors.js";
import { readRows } from "./ops/compare.js";

const addon = loadAddon();
const limits = { tokens: 16, sequences: 4, outputs: 3, words: 200 };
const open = (changes: Partial<DeviceOptions> = {}) => new addon.Device({ kind: "cpu", limits, ...changes });
const DIRECT = { capture: false };

const bed = new Testbed(open());
const { device } = bed;
afterAll(() => device.close());

const linearCase: LinearCase = { rows: 8, n: 32, k: 32, weights: "row", norm: "rms", bias: true, residual: true };
const linear = placeLinear(bed, linearCase, linearData(linearCase));
const attentionCase = { heads: 2, groupSize: 2, headSize: 16, rope: 1, blockSize: 4, contexts: [0], steps: [[8]] };
const data = attentionData(attentionCase);
const attention = placeAttention(bed, attentionCase, data, reserveCache(bed, attentionCase, data), data.steps[0]);
const history = bed.dense(hostTensor("i32", 3, new Float32Array(3 * 24)));
const table = bed.matrix(randomTensor("bf16", 16, 32, 1));
const embed: EmbedOp = { op: "embed", history, table, firstToken: 0, gain: 1, positions: table, output: linear.input };
const select: SelectOutputsOp = { op: "selectOutputs", input: linear.output, output: bed.reserve("bf16", 2, 32) };
const sample: SampleOp = { op: "sample", logits: bed.tensor(randomTensor("f32", 2, 16, 1)), vocabulary: 12, history };
const pack = wholePack(bed.dense(randomTensor("bf16", 16, 32, 1)), table);

describe("opening", () => {
  test.each([
    [{ kind: "tpu" }, 'unknown kind "tpu"'],
    [{ threads: 0 }, "threads must be from 1"],
    [{ kernels: "mmx" }, /no "mmx" kernels, only .*portable/],
    [{ limits: { ...limits, words: -1 } }, "words must be a whole number"],
    [{ groups: { tensor: { rank: 2, size: 2 } } }, "no rank 2 in a group of 2"],
    [{ groups: { tensor: { rank: 0, size: 2, state: new Uint8Array(64) } } }, "groupStateBytes long"],
    [{ abort: new Uint8Array(4) }, "abort must be an Int32Array"],
  ])("refuses case %#", (changes, message) => {
    expect(() => open(changes as object)).toThrow(message);
  });

  test("finds cards, or says why not", () => {
    const { cards, reason } = addon.probeCuda();
    expect(Boolean(reason)).toBe(cards.length === 0);
  });

  test("a closed device refuses further calls, and leaves the others open", () => {
    const other = open();
    other.close();
    other.close();
    expect(() => other.allocate(1)).toThrow("the device is closed");
    expect(device.traits().fp8Activations).toBe(false);
  });

  test.runIf(existsSync("/proc/self/task"))("a worker that is stopped takes its device's threads with it", async () => {
    const threads = () => readdirSync("/proc/self/task").length;
    const source = `
      const { parentPort, workerData } = require("node:worker_threads");
      import(workerData.url).then(({ loadAddon }) => {
        globalThis.device = new (loadAddon().Device)(workerData.options);
        parentPort.on("message", () => {}).postMessage("open");
      });`;
    const url = new URL("../../dist/program/addon.js", import.meta.url).href;
    const worker = new Worker(source, {
      eval: true,
      workerData: { url, options: { kind: "cpu", limits, threads: 40 } },
    });
    await once(worker, "message");
    const before = threads();
    await worker.terminate();
    await expect.poll(threads, { timeout: 30_000 }).toBeLessThanOrEqual(before - 39);
  });
});

describe("buffers", () => {
  test.each([100, 200_000, 40_000_000])("of %i bytes start as zeros, and keep what is uploaded", (bytes) => {
    for (let round = 0; round < 2; round++) {
      const buffer = device.allocate(bytes);
      device.upload(buffer, bytes - 3, new DataView(Uint8Array.of(9, 1, 2, 3).buffer, 1));
      const tail = new Uint8Array(new SharedArrayBuffer(8), 2);
      device.download(buffer, bytes - 6, tail);
      expect([...tail]).toEqual([0, 0, 0, 1, 2, 3]);
      device.upload(buffer, bytes - 6, tail.fill(7));
      device.free(buffer);
    }
  });

  test.each([
    [() => device.allocate(1.5), "bytes must be a whole number"],
    [() => device.allocate(2 ** 52), "out of memory"],
    [() => device.allocateMatrix("bf16", 24, 8), "not 24 x 8"],
    [() => device.allocateMatrix("i32", 16, 8), "cannot be i32"],
    [() => device.upload(device.allocate(8), 1, new Uint8Array(8)), "ends at byte 9 of a buffer of 8"],
    [() => device.download(device.allocate(8), 0, new Float32Array(3)), "ends at byte 12 of a buffer of 8"],
    [() => device.upload(history.buffer, 0, [1] as never), "must be a typed array"],
    [() => device.free(99_999), "there is no buffer 99999"],
  ])("refuse case %#", (call, message) => {
    expect(call).toThrow(message);
  });
});

describe("compile", () => {
  const vector = bed.reserve("f32", 1, 32);
  const f8Rows = bed.reserve("f8", 8, 32);
  test.each<[string, object]>([
    ['unknown op "conv"', { op: "conv" }],
    ["gain must be a number", { ...linear, gain: undefined }],
    ["gain must be finite", { ...linear, gain: Number.NaN }],
    ["input ends at byte", { ...linear, input: { ...linear.input, rows: 2 ** 29 } }],
    ["input is empty", { ...linear, input: { ...linear.input, rows: 0 } }],
    ["a stride of 16 for 32 columns", { ...linear, input: { ...linear.input, stride: 16 } }],
    ["16-byte boundaries", { ...linear, input: { ...linear.input, offset: 8 } }],
    ["input is 8 x 24, expected 8 x 32", { ...linear, input: { ...linear.input, columns: 24 } }],
    ["input cannot be f16", { ...linear, input: { ...linear.input, dtype: "f16" } }],
    ["input is a view of a matrix", { ...linear, input: { ...linear.input, buffer: table.buffer } }],
    ["weight was not allocated as a matrix", { ...linear, weight: { ...linear.weight, rows: 64 } }],
    ["scales go with f8 weights", { ...linear, scales: undefined }],
    ["scales is 1 x 32, expected 4 x 1", { ...linear, scales: { granularity: "block", values: vector } }],
    ["bias is 1 x 16", { ...linear, bias: { ...vector, columns: 16 } }],
    ["only a layer norm has a bias", { ...linear, norm: { ...linear.norm, bias: vector } }],
    ["expected 8 x 16", { ...linear, gated: true }],
    ["output overlaps input", { ...linear, output: linear.input }],
    ["output overlaps residual", { ...linear, residual: linear.output }],
    ["cannot quantise activations", { ...linear, quantize: { granularity: "token" } }],
    ["cannot write f8 activations", { ...linear, residual: undefined, output: f8Rows, outputScale: 1 }],
    ["an f8 input needs static quantisation", { ...linear, input: f8Rows }],
    ["read 2 KV heads, not 1", { ...attention, groupOffset: 1 }],
    ["of an even size", { ...attention, headSize: 15 }],
    ["its heads need 128", { ...attention, headSize: 32 }],
    ["a power of two", { ...attention, blockSize: 3 }],
    ["cache is 3 x 128, expected 3 x 256", { ...attention, blockSize: 8 }],
    ["only an f8 cache has scales", { ...attention, keyScale: 2 }],
    ["frequencies is 1 x 32", { ...attention, rope: { frequencies: vector, gain: 1 } }],
    ["not within the source's 32", { ...pack, sourceColumn: 1 }],
    ["not within the matrix's 32", { ...pack, column: 8 }],
    ["not within the matrix's 16", { ...pack, groupSpacing: 16 }],
    ["an f8 source needs an f8 matrix", { ...pack, source: f8Rows }],
    ["scales go with a wider source", { ...pack, matrix: linear.weight }],
    ["a table has no scales", { ...embed, table: linear.weight }],
    ["history cannot be f32", { ...embed, history: vector }],
    ["a vocabulary of 17 does not fit 16", { ...sample, vocabulary: 17 }],
    ["the device has no tensor group", { op: "allReduce", group: "tensor", tensor: vector }],
  ])("refuses, naming the op: %s", (message, op) => {
    const compile = () => device.compile([linear, op as Op], DIRECT);
    expect(compile).toThrow(message);
    expect(compile).toThrow(/^op 1 \(/);
  });

  test("takes views that lie side by side in the same rows", () => {
    const wide = bed.reserve("bf16", 8, 72);
    const withOutputAt = (column: number) => [
      { ...linear, input: sliceColumns(wide, 0, 32), output: sliceColumns(wide, column, 32) },
    ];
    expect(() => device.compile(withOutputAt(32), DIRECT)).not.toThrow();
    expect(() => device.compile(withOutputAt(24), DIRECT)).toThrow("output overlaps input");
  });

  test("refuses to capture on a CPU", () => {
    expect(() => device.compile([linear], { capture: true })).toThrow("cannot capture");
  });
});

describe("run", () => {
  const program = device.compile([embed, linear, attention, select, sample], DIRECT);
  const draw = { row: 0, draws: true, topCount: 1 };
  const valid = { rows: 2, position: 3, blocks: [2, 1], newTokens: [11, 0], outputs: [draw] };
  const stepWith = (changes: StepSequence) => buildStep([{ ...valid, ...changes }]);
  const withWord = (index: number, value: number) => stepWith({}).with(index, value);

  test.each<[string, Int32Array | undefined]>([
    ["step must be an Int32Array", undefined],
    ["words, in an array of 20", stepWith({}).subarray(0, 20)],
    ["the length is", stepWith({ blocks: new Array(200).fill(0) })],
    ["the token count is 0", buildStep([])],
    ["the token count is 9, outside 1 to 8", stepWith({ rows: 9 })],
    ["the sequence count is 5", decodeStep(5)],
    ["the output count is 3, outside 0 to 2", stepWith({ outputs: [draw, draw, draw] })],
    ["a slot is 3", stepWith({ slot: 3 })],
    ["a position is 15, outside 0 to 14", stepWith({ position: 15 })],
    ["a block id is 3", stepWith({ blocks: [0, 3] })],
    ["a block id is -1", stepWith({ blocks: [-1, 0] })],
    ["a token id is 12", stepWith({ newTokens: [12] })],
    ["the new tokens' position is 23", stepWith({ newTokenPosition: 23 })],
    ["an allowed token is -1", stepWith({ allowed: [-1] })],
    ["a biased token is 12", stepWith({ biases: [[12, 1]] })],
    ["an output's row is 2", stepWith({ outputs: [{ ...draw, row: 2 }] })],
    ["top count is 13", stepWith({ outputs: [{ ...draw, topCount: 13 }] })],
    ["the list of blocks", withWord(HEADER_WORDS + SequenceField.blocks, 2 ** 31 - 1)],
    ["the offset of mask words", withWord(HEADER_WORDS + SequenceField.mask, stepWith({}).length)],
    ["the count of late words is 200", withWord(Header.lateWords, 200)],
    ["the list of outputs", withWord(Header.outputRecords, -3)],
    ["have 1 of its 2 rows", withWord(HEADER_WORDS + SequenceField.rowCount, 1)],
    ["is listed under sequence 1", withWord(stepWith({})[Header.rowSequences], 1)],
  ])("refuses a step: %s", (message, step) => {
    expect(() => device.run(program, step)).toThrow(message);
    expect(() => device.wait()).toThrow("no step is in flight");
  });

  test("refuses a draw that the history has no room for", () => {
    const step = buildStep([{ position: 23, outputs: [draw] }]);
    expect(() => bed.run([sample], step)).toThrow("the position after an output is 24");
  });

  test("keeps three steps in flight, each with its own results", () => {
    device.run(program, stepWith({ allowed: [4] }));
    device.run(program, stepWith({ allowed: [9] }));
    device.run(program, stepWith({ allowed: [7] }));
    expect(() => device.run(program, stepWith({}))).toThrow("3 steps are already in flight");
    expect(() => device.wait(new Int32Array(RESULT_WORDS - 1))).toThrow("no room for 1 outputs");
    for (const token of [4, 9, 7]) {
      const results = new Int32Array(RESULT_WORDS);
      expect(device.wait(results)).toBeGreaterThan(0);
      expect(results[0]).toBe(token);
    }
  });

  test("a step samples only once its masks have come, and nothing overtakes it", () => {
    const results = new Int32Array(RESULT_WORDS);
    device.run(program, stepWith({ mask: [1 << 3] }));
    expect(() => device.run(program, stepWith({}))).toThrow("has not been resumed");
    expect(() => device.wait(results)).toThrow("has not been resumed");
    expect(() => device.resume(Int32Array.of(1))).toThrow("expects 2 late words, not 1");
    device.resume(Int32Array.of(2, 1 << 7));
    expect(() => device.resume(Int32Array.of(2, 1))).toThrow("no step can be resumed");
    device.wait(results);
    expect(results[0]).toBe(7);
  });

  test("refuses a program that was released, or whose buffer was freed", () => {
    const output = bed.reserve("bf16", 8, 32);
    const doomed = device.compile([{ ...linear, output }], DIRECT);
    device.free(output.buffer);
    expect(() => device.run(doomed, decodeStep(1))).toThrow("a buffer that was freed");
    device.release(doomed);
    expect(() => device.run(doomed, decodeStep(1))).toThrow("there is no program");
  });

  test("a damaged step is refused, or stays inside its buffers", () => {
    const sampling = {
      temperature: 1,
      topK: 3,
      topP: 0.5,
      repetitionPenalty: 2,
      allowed: [1, 2],
      biases: [[1, 2]],
    } as const;
    const step = buildStep([{ ...valid, ...sampling }, valid]);
    const word = fc.oneof(fc.integer({ min: -2, max: step.length + 2 }), fc.integer());
    const damage = fc.array(fc.tuple(fc.nat(step.length - 1), word), { minLength: 1, maxLength: 3 });
    let accepted = 0;
    const attempt = (changes: [number, number][]) => {
      const damaged = changes.reduce((words, [index, value]) => words.with(index, value), step);
      try {
        device.run(program, damaged);
      } catch (error) {
        expect((error as Error).message).toMatch(/^step: /);
        return;
      }
      if (damaged[Header.lateWords] > 0) device.resume(new Int32Array(damaged[Header.lateWords]));
      device.wait();
      accepted++;
    };
    fc.assert(fc.property(damage, attempt), { seed: 1, numRuns: 3000 });
    expect(accepted).toBeGreaterThan(100);
    for (const tensor of [history, linear.input, linear.output, attention.output]) readRows(bed, tensor, 0);
  });
});
