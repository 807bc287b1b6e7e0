import type { DeviceTraits } from "./addon.js";
import { HEADER_WORDS, Header, MAX_DRAFTS, SEQUENCE_WORDS, SequenceField, type StepLimits } from "./step-layout.js";

/** The most rows that a sequence can have in a graph: its token and its drafts. */
export const GRAPH_SEQUENCE_ROWS = MAX_DRAFTS + 1;
/** Graphs go up to this size for the drafts' sake, however few sequences there may be. */
const DRAFTED_GRAPH_ROWS = 64;
/** A linear that has no kernel for few rows is slower on part of a tile than on a whole one. */
const FEWEST_TILED_ROWS = 8;

/** The steps that one compiled program serves. */
export interface ProgramShape {
  tokens: number;
  outputs: number;
  /** Replayed as a graph, so only for steps in which each sequence has at most GRAPH_SEQUENCE_ROWS rows. */
  capture: boolean;
  /** FP8 linears quantise their input. */
  quantize: boolean;
}

/** A graph costs its full rows whatever is live, and each one takes time to capture. */
function nextBucket(rows: number): number {
  if (rows < 8) return rows + 1;
  if (rows < 32) return rows + 8;
  if (rows < 64) return rows + 16;
  if (rows < 256) return rows + 32;
  return rows + (rows < 512 ? 64 : 128);
}

function captureBuckets(limits: StepLimits, fewest: number): number[] {
  const drafted = Math.min(limits.sequences * GRAPH_SEQUENCE_ROWS, DRAFTED_GRAPH_ROWS);
  const most = Math.min(Math.max(limits.sequences, drafted), limits.tokens, limits.outputs);
  const buckets: number[] = [];
  for (let rows = fewest; rows < most; rows = nextBucket(rows)) buckets.push(rows);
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
  const captured = traits.graphs && !eager ? captureBuckets(limits, wide > 0 ? 1 : FEWEST_TILED_ROWS) : [];
  const direct = traits.graphs && wide > 0 && wide < limits.tokens ? [wide, limits.tokens] : [limits.tokens];
  return [...captured.map((rows) => shapeOf(rows, true)), ...direct.map((rows) => shapeOf(rows, false))];
}

function fitsGraphs(step: Int32Array): boolean {
  for (let sequence = 0; sequence < step[Header.sequences]; sequence++) {
    if (step[HEADER_WORDS + sequence * SEQUENCE_WORDS + SequenceField.rowCount] > GRAPH_SEQUENCE_ROWS) return false;
  }
  return true;
}

/** The index of the first shape that serves the step. One beyond the limits gets the last, which refuses it. */
export function pickProgram(shapes: readonly ProgramShape[], step: Int32Array): number {
  const tokens = step[Header.tokens];
  const replayable = fitsGraphs(step);
  const index = shapes.findIndex((shape) => tokens <= shape.tokens && (replayable || !shape.capture));
  return index < 0 ? shapes.length - 1 : index;
}
