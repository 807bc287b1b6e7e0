/** Measures one rank's shard, which takes seconds for a model of tens of thousands of tensors. */

import { UserError } from "../errors.js";
import type { Footprint, ModelPlan } from "../model/api.js";
import { measureModel } from "../model/load.js";
import type { RankPlace } from "./topology.js";

export interface MeasureTask extends RankPlace {
  plan: ModelPlan;
}

/** A UserError would lose its class between threads, so its message is returned. */
export default async function measureRank({ plan, tensor, pipeline }: MeasureTask): Promise<Footprint | string> {
  try {
    return await measureModel(plan, tensor, pipeline);
  } catch (error) {
    if (error instanceof UserError) return error.message;
    throw error;
  }
}
