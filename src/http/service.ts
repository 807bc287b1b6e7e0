import type { Logger } from "pino";
import type { Engine } from "../engine/api.js";
import type { Metrics } from "../metrics/metrics.js";
import type { TextModel } from "../text/text-model.js";
import type { Admission } from "./admission.js";
import type { Grammars } from "./structured/grammars.js";

/** What the routes serve. */
export interface ServedModel {
  engine: Engine;
  text: TextModel;
  logger: Logger;
  /** The first goes in replies and metrics. */
  servedModelNames: readonly string[];
  /** The folder or hub id that the model came from. */
  modelRoot: string;
  version: string;
  /** Chat template variables that a request's own override. */
  defaultTemplateVariables?: object;
  /** How many alternatives a request may ask for, if fewer than the sampler can give. */
  maxLogprobs?: number;
}

export interface Service extends ServedModel {
  metrics: Metrics;
  admission: Admission;
  grammars: Grammars;
}
