/** Streams a checkpoint's tensors into a quantised one, a band at a time on every core. */

import { statfs } from "node:fs/promises";
import { Piscina } from "piscina";
import { lengthOf, type Range } from "../checkpoint/range.js";
import { byteCount, STORED_BYTES, type StoredTensor } from "../checkpoint/stored-tensor.js";
import { CheckpointWriter, type PlannedTensor } from "../checkpoint/writer.js";
import { UserError } from "../errors.js";
import { inLanes } from "../lanes.js";
import { formatBytes } from "../progress.js";
import { TILES } from "../quant/scales.js";
import type { Calibration } from "./calibrate.js";
import { fp8Scale, type Rounded } from "./rounding.js";
import type { Module } from "./survey.js";
import { TARGETS, type Target, type TargetName } from "./targets.js";
import type { Band, RoundingTask } from "./worker.js";

const BAND_WEIGHTS = 2 ** 21;
const COPY_BYTES = 2 ** 23;

export interface Conversion {
  target: TargetName;
  sparse: boolean;
  groups: readonly Module[][];
  /** Written as they are. */
  copied: readonly StoredTensor<string>[];
  calibration?: Calibration;
  threads: number;
  onProgress(fraction: number): void;
}

function cut(length: number, step: number): Range[] {
  return Array.from({ length: Math.ceil(length / step) }, (_, index) => ({
    start: index * step,
    end: Math.min((index + 1) * step, length),
  }));
}

/** Bands start on the edges of every format's tiles. */
function* bands(modules: readonly Module[]): Generator<[Module, Range]> {
  const edge = TILES.block.rows;
  for (const module of modules) {
    const { rows, columns, transposed } = module;
    const height = transposed ? rows : edge * Math.max(1, Math.floor(BAND_WEIGHTS / (edge * columns)));
    for (const band of cut(rows, height)) yield [module, band];
  }
}

function* copies(tensors: readonly StoredTensor<string>[]): Generator<[StoredTensor<string>, Range]> {
  for (const tensor of tensors) for (const part of cut(tensor.bytes ?? 0, COPY_BYTES)) yield [tensor, part];
}

function notFinite({ weight }: Module): UserError {
  return new UserError(`Tensor ${weight.name} holds NaN or infinity, so it cannot be quantised`);
}

class Converter {
  private readonly target: Target;
  private readonly modules: Module[];
  private readonly writer = new CheckpointWriter();
  private readonly pool: Piscina;
  /** For each module, the largest weight of its group. */
  private readonly largest = new Map<Module, number>();
  private readonly totalBytes: number;
  private readBytes = 0;

  constructor(private readonly job: Conversion) {
    this.target = TARGETS[job.target];
    this.modules = job.groups.flat();
    this.pool = new Piscina({
      filename: new URL("./worker.js", import.meta.url).href,
      minThreads: 1,
      maxThreads: job.threads,
      idleTimeout: Infinity,
    });
    const passes = this.target.needsLargest ? 2 : 1;
    this.totalBytes =
      job.copied.reduce((sum, tensor) => sum + (tensor.bytes ?? 0), 0) +
      passes * this.modules.reduce((sum, { weight }) => sum + byteCount(weight), 0);
  }

  async writeTo(folder: string): Promise<number> {
    const { job, target, writer } = this;
    const lanes = job.threads + 1;
    if (target.needsLargest) await inLanes(bands(this.modules), lanes, ([module, rows]) => this.measure(module, rows));
    for (const group of job.groups) this.shareLargest(group);
    const constants = this.constants();
    const planned: PlannedTensor[] = [
      ...job.copied.map((tensor) => ({ ...tensor, bytes: tensor.bytes ?? 0 })),
      ...this.modules.flatMap((module) =>
        [target.codes(module), target.scales(module) ?? []]
          .flat()
          .map((tensor) => ({ ...tensor, name: `${module.name}.${tensor.name}`, bytes: byteCount(tensor) })),
      ),
      ...constants.map(([name]) => ({ name, dtype: "F32", shape: [1], bytes: STORED_BYTES.F32 })),
    ];
    const bytes = planned.reduce((sum, tensor) => sum + tensor.bytes, 0);
    const { bavail, bsize } = await statfs(folder);
    if (bytes > bavail * bsize) {
      throw new UserError(
        `The result takes ${formatBytes(bytes)}, and its disk has ${formatBytes(bavail * bsize)} free`,
      );
    }
    // Some loaders expect a module's tensors in one file.
    await writer.create(
      folder,
      planned.sort((a, b) => (a.name < b.name ? -1 : 1)),
    );
    await inLanes(constants, lanes, ([name, value]) => writer.write(name, 0, Float32Array.of(value)));
    await inLanes(copies(job.copied), lanes, ([tensor, part]) => this.copy(tensor, part));
    await inLanes(bands(this.modules), lanes, ([module, rows]) => this.round(module, rows));
    await writer.flush();
    return bytes;
  }

  async close(): Promise<void> {
    await Promise.all([this.writer.close(), this.pool.destroy()]);
  }

  private async read({ source, position }: StoredTensor<string>, part: Range): Promise<Uint8Array> {
    const bytes = await source.read(position + part.start, new Uint8Array(lengthOf(part)));
    this.readBytes += bytes.length;
    this.job.onProgress(this.readBytes / this.totalBytes);
    return bytes;
  }

  private async readBand({ weight, columns, transposed }: Module, rows: Range): Promise<Band> {
    const pitch = columns * STORED_BYTES[weight.dtype];
    const bytes = await this.read(weight, { start: rows.start * pitch, end: rows.end * pitch });
    return { dtype: weight.dtype, bytes, shape: { rows: lengthOf(rows), columns, transposed } };
  }

  private onThread<Result>(name: "measure" | "round", task: Band): Promise<Result> {
    return this.pool.run(task, { name, transferList: [task.bytes.buffer as ArrayBuffer] });
  }

  private async measure(module: Module, rows: Range): Promise<void> {
    const largest = await this.onThread<number>("measure", await this.readBand(module, rows));
    if (!Number.isFinite(largest)) throw notFinite(module);
    this.largest.set(module, Math.max(this.largest.get(module) ?? 0, largest));
  }

  private shareLargest(group: readonly Module[]): void {
    const largest = Math.max(...group.map((module) => this.largest.get(module) ?? 0));
    for (const module of group) this.largest.set(module, largest);
  }

  private constants(): [name: string, value: number][] {
    const { calibration } = this.job;
    const under = (module: string, values: Record<string, number>): [string, number][] =>
      Object.entries(values).map(([name, value]) => [`${module}.${name}`, value]);
    return [
      ...this.modules.flatMap((module) => {
        const input = calibration?.inputs.get(module.weight.name)?.largest;
        return under(module.name, this.target.constants(this.largest.get(module) ?? 0, input));
      }),
      ...[...(calibration?.caches ?? [])].flatMap(([attention, { key, value }]) =>
        under(attention, { k_scale: fp8Scale(key), v_scale: fp8Scale(value) }),
      ),
    ];
  }

  private async copy(tensor: StoredTensor<string>, part: Range): Promise<void> {
    await this.writer.write(tensor.name, part.start, await this.read(tensor, part));
  }

  private async round(module: Module, rows: Range): Promise<void> {
    const { target, sparse, calibration } = this.job;
    const squares = sparse ? calibration?.inputs.get(module.weight.name)?.squares : undefined;
    const importance = squares && Float32Array.from(squares, Math.sqrt);
    const largest = this.largest.get(module) ?? 0;
    const task: RoundingTask = { ...(await this.readBand(module, rows)), target, sparse, importance, largest };
    const rounded = await this.onThread<Rounded | undefined>("round", task);
    if (!rounded) throw notFinite(module);
    for (const part of ["codes", "scales"] as const) {
      // A band starts where the tensor of the rows above it would end.
      const above = this.target[part]({ rows: rows.start, columns: module.columns });
      if (above)
        await this.writer.write(`${module.name}.${above.name}`, rows.start > 0 ? byteCount(above) : 0, rounded[part]);
    }
  }
}

/** Returns the bytes of weights written. */
export async function convert(job: Conversion, folder: string): Promise<number> {
  const converter = new Converter(job);
  return converter.writeTo(folder).finally(() => converter.close());
}
