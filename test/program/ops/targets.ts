import { afterAll, test } from "vitest";
import { Testbed } from "../../../src/bench/kernels/testbed.js";
import { type DeviceOptions, loadAddon, type NativeDevice } from "../../../src/program/addon.js";

export const LIMITS = { tokens: 4096, sequences: 1200, outputs: 1200, words: 1 << 17 };

/** One way to run ops: a back end, its kernels, and whether programs are captured. */
export class Target {
  private opened?: NativeDevice;

  constructor(
    readonly name: string,
    readonly options: Omit<DeviceOptions, "limits">,
    readonly capture = false,
  ) {}

  get cuda() {
    return this.options.kind === "cuda";
  }

  /** Gives `body` a testbed. A failure may leave the device with a step in flight, so the next use opens another. */
  use<T>(body: (bed: Testbed) => T) {
    this.opened ??= new (loadAddon().Device)({ ...this.options, limits: LIMITS });
    const bed = new Testbed(this.opened);
    try {
      const result = body(bed);
      bed.free();
      return result;
    } catch (error) {
      this.close();
      throw error;
    }
  }

  close() {
    this.opened?.close();
    this.opened = undefined;
  }
}

/** Every instruction set that this machine has. Three threads share work unevenly. */
export function cpuTargets() {
  const all = ["amx", "avx512", "avx2", "portable"];
  const best = new Target("best", { kind: "cpu" });
  const first = all.indexOf(best.use((bed) => bed.device.traits().kernels));
  best.close();
  return all.slice(first).map((kernels) => new Target(kernels, { kind: "cpu", kernels, threads: 3 }));
}

export function cudaTargets() {
  return [undefined, "generic"].flatMap((kernels) =>
    [false, true].map(
      (capture) =>
        new Target(`${kernels ?? "best"}-${capture ? "captured" : "direct"}`, { kind: "cuda", kernels }, capture),
    ),
  );
}

/** What a case asks of a device. */
export interface Needs {
  fp8Activations?: boolean;
  /** CUDA lacks it: f32 activations, f16 or f32 weights, an unusual head size. */
  cpu?: boolean;
  /** Too large for a quick run on a CPU. */
  cuda?: boolean;
  /** It has no step of one-row sequences. */
  direct?: boolean;
}

export type DefineCase = (name: string, needs: Needs, body: (bed: Testbed, capture: boolean) => void) => void;

/** Returns a function that makes one test of a case for each target that can run it. */
export function caseDefiner(targets: readonly Target[]): DefineCase {
  afterAll(() => {
    for (const target of targets) target.close();
  });
  return (name, needs, body) => {
    for (const target of targets) {
      if (target.cuda ? needs.cpu : needs.cuda) continue;
      if (needs.direct && target.capture) continue;
      if (needs.fp8Activations && (!target.cuda || target.options.kernels)) continue;
      test(`${name} [${target.name}]`, ({ skip }) => {
        if (needs.fp8Activations && !target.use((bed) => bed.device.traits().fp8Activations)) skip();
        target.use((bed) => body(bed, target.capture));
      });
    }
  };
}

/** Keeps only the last result, which is enough for a case's targets to share a reference. */
export function rememberLast<Key, Value>(compute: (key: Key) => Value) {
  let last: { key: Key; value: Value } | undefined;
  return (key: Key) => {
    if (last?.key !== key) last = { key, value: compute(key) };
    return last.value;
  };
}

/** `{rows: 3, bias: true}` reads "rows=3 bias". */
export function describeCase(spec: object) {
  return Object.entries(spec)
    .filter(([, value]) => value !== undefined && value !== false && typeof value !== "object")
    .map(([key, value]) => (value === true ? key : `${key}=${value}`))
    .join(" ");
}
