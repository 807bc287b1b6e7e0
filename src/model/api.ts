/** What a rank needs from the model, and the choices that shape it. Plans survive postMessage. */

import type { Range } from "../checkpoint/range.js";
import type { Speculation } from "../drafters/config.js";
import type { StepLimits } from "../program/step-layout.js";
import type { WeightTraffic } from "../program/weight-traffic.js";

export interface ModelSource {
  /** Holds config.json, and the weights unless they are dummies. Absent for a catalogue model with dummy weights. */
  folder?: string;
  /** The parsed config.json, with any overrides applied. */
  config: Record<string, unknown>;
  /** Random weights in the format that the config declares. */
  dummy: boolean;
}

/** Read from the config alone, before any rank starts. */
export interface ModelSummary {
  architecture: string;
  /** The weight format, in words. */
  format: string;
  vocabularySize: number;
  maxPositions: number;
  /** The most ranks that the model can be split over. */
  heads: number;
}

export interface ModelPlan {
  source: ModelSource;
  /** Activations, and weights that are not quantised. */
  dtype: "bf16" | "f32";
  /** Quantise 16-bit and 32-bit linears to FP8 while loading. */
  quantize: boolean;
  /** Linears with block or vector scales quantise their input in vectors, not by token. */
  vectorInputs?: boolean;
  kvCache: "auto" | "fp8";
  blockSize: number;
  maxModelLength: number;
  limits: StepLimits;
  /** Never capture graphs. */
  eager: boolean;
  expertParallel?: boolean;
  /** A request's results must not depend on what else is running. */
  deterministic?: boolean;
  speculation?: Speculation;
  /** Of a draft model or an EAGLE-3 head. */
  drafter?: ModelSource;
}

/** What one rank's shard costs. */
export interface Footprint {
  readonly layers: Range;
  /** All its weights, scales and norms. */
  readonly residentBytes: number;
  /** The activations of the largest step. */
  readonly workingBytes: number;
  /** An estimate of what CUDA's kernels take besides. */
  readonly scratchBytes: number;
  /** What each token of the longest context costs in the token history, over all sequences. */
  readonly positionBytes: number;
  /** What one KV block costs on this rank, over all layers. */
  readonly blockBytes: number;
  /** What one slot of recurrent state costs on this rank, over all layers; 0 for a model that has none. */
  readonly stateBytes: number;
  readonly weightTraffic: WeightTraffic;
  /** Things that the operator should see. */
  readonly notes: readonly string[];
}

export interface CacheSize {
  blockCount: number;
  stateCount: number;
  /** What the token history spans: at most the plan's. */
  maxModelLength: number;
}

/** One rank's shard, with its weights and working memory on the device. */
export interface LoadedModel extends Footprint {
  /** Allocates both pools and the token history, and compiles every program. It runs no collective. */
  prepare(size: CacheSize): StepRunner;
}

export interface StepRunner {
  /** Picks the program that fits the step, and starts it. */
  run(step: Int32Array): void;
  /** As `NativeDevice.resume`. */
  resume(lateWords: Int32Array): void;
  /** As `NativeDevice.wait`. */
  wait(results?: Int32Array): number;
}
