import { stepLimits } from "../engine/batch.js";
import { UserError } from "../errors.js";
import type { ModelPlan, ModelSource, ModelSummary } from "../model/api.js";
import { MAX_STEPS_IN_FLIGHT } from "../program/step-layout.js";
import type { Placement, PlacementOptions } from "./placement.js";
import type { Topology } from "./topology.js";

export interface Model {
  source: ModelSource;
  summary: ModelSummary;
  drafter?: ModelSource;
}

/** The operator's choices on one node. What is left out depends on the device or the model. */
export interface EngineSettings extends PlacementOptions {
  topology: Topology;
  node: number;
  /** These go into the plan as they are. */
  choices: Omit<ModelPlan, "source" | "drafter" | "dtype" | "maxModelLength" | "limits">;
  gpuMemoryUtilization: number;
  prefixCaching: boolean;
  maxModelLength?: number;
  maxSequences?: number;
  maxStepTokens?: number;
  blockCount?: number;
  /** For each rank. */
  threads?: number;
  kernels?: string;
  stepTimeoutSeconds?: number;
}

export function planModel(settings: EngineSettings, model: Model, { defaults }: Placement): ModelPlan {
  const { source, summary, drafter } = model;
  const { topology, dtype, choices, maxModelLength = summary.maxPositions } = settings;
  if (topology.tensorRanks > summary.heads) {
    throw new UserError(
      `The model has ${summary.heads} attention heads. Lower --tensor-parallel-size to that or less.`,
    );
  }
  if (maxModelLength > summary.maxPositions) {
    throw new UserError(
      `--max-model-len ${maxModelLength} is more than the model's ${summary.maxPositions} positions. Lower it, or extend the model's config with --hf-overrides.`,
    );
  }
  const sequences = settings.maxSequences ?? defaults.sequences;
  const limits = stepLimits({
    tokens: settings.maxStepTokens ?? Math.max(defaults.tokens, sequences),
    sequences,
    vocabularySize: summary.vocabularySize,
    maxModelLength,
    blockSize: choices.blockSize,
  });
  const passes = choices.speculation?.method === "ngram" ? 0 : (choices.speculation?.most ?? 0);
  limits.inFlight = MAX_STEPS_IN_FLIGHT * (1 + passes);
  return { ...choices, source, drafter, dtype, maxModelLength, limits };
}
