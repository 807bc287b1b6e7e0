import type { DeviceTraits } from "./addon.js";
import { Header, type StepLimits } from "./step-layout.js";

/** The steps that one compiled program serves. */
export interface ProgramShape {
  tokens: number;
  outputs: number;
  /** Replayed as a graph, so only for steps in which each sequence has one row. */
  capture: boolean;
  /** FP8 linears quantise their input. */
  quantize: boolean;
}

/** A graph costs its full rows whatever is live, and each one takes time to capture. */
function nextBucket(rows: number): number {
  if (rows < 8) return 2 * rows;
  if (rows < 32) return rows + 8;
  if (rows < 64) return rows + 16;
  if (rows < 256) return rows + 32;
  return rows + (rows < 512 ? 64 : 128);
}

function captureBuckets(limits: StepLimits): number[] {
  const most = Math.min(limits.sequences, limits.tokens, limits.outputs);
  const buckets: number[] = [];
  for (let rows = 1; rows < most; rows = nextBucket(rows)) buckets.push(rows);
  return [...buckets, most];
}

/** In order of preference. The last is at the full limits, and serves any step. */
export function listProgramShapes(traits: DeviceTraits, limits: StepLimits, eager: boolean): ProgramShape[] {
  const wide = traits.wideActivationRows;
  const shapeOf = (tokens: number, capture: boolean): ProgramShape => ({
    tokens,
    outputs: Math.min(tokens, limits.outputs),
    capture,
    quantize: traits.fp8Activations && tokens > wide,
  });
  const captured = traits.graphs && !eager ? captureBuckets(limits) : [];
  const direct = traits.graphs && wide > 0 && wide < limits.tokens ? [wide, limits.tokens] : [limits.tokens];
  return [...captured.map((rows) => shapeOf(rows, true)), ...direct.map((rows) => shapeOf(rows, false))];
}

/** The index of the first shape that serves the step. One beyond the limits gets the last, which refuses it. */
export function pickProgram(shapes: readonly ProgramShape[], step: Int32Array): number {
  const tokens = step[Header.tokens];
  const oneRowEach = tokens === step[Header.sequences];
  const index = shapes.findIndex((shape) => tokens <= shape.tokens && (oneRowEach || !shape.capture));
  return index < 0 ? shapes.length - 1 : index;
}
