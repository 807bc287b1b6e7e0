import type { Config } from "../checkpoint/config.js";
import {
  type ExpertGroups,
  MOST_CHOSEN_EXPERTS,
  MOST_EXPERT_GROUPS,
  MOST_EXPERTS,
  type Routing,
} from "../program/ops.js";

/** A routing as config.json describes it: its bias is among the weights. */
export type RoutingSpec = Omit<Routing, "bias">;

/** What a family's config calls each count. */
export interface RoutingKeys {
  experts: string;
  chosen: string;
  groups?: string;
  keptGroups?: string;
}

export type RoutingRule = Pick<Routing, "scores" | "normalize" | "scale"> & Partial<Pick<ExpertGroups, "rankBy">>;

/** Keeping every group is the same as having none. */
function readGroups(
  config: Config,
  keys: RoutingKeys,
  experts: number,
  rankBy: ExpertGroups["rankBy"],
): ExpertGroups | undefined {
  if (!keys.groups || !keys.keptGroups) return undefined;
  const count = config.count(keys.groups, 1, { most: MOST_EXPERT_GROUPS });
  const kept = config.count(keys.keptGroups, count, { most: count });
  if (kept === count) return undefined;
  if (experts % count !== 0) throw config.error(keys.groups, `is ${count}, which does not divide ${experts} experts`);
  if (rankBy === "bestTwo" && count === experts) {
    throw config.error(keys.groups, `is ${count}, but a group is ranked by its best two experts`);
  }
  return { count, kept, rankBy };
}

export function readRouting(config: Config, keys: RoutingKeys, { rankBy = "best", ...rule }: RoutingRule): RoutingSpec {
  config.choice("hidden_act", ["silu", "swish"], "silu");
  const experts = config.count(keys.experts, undefined, { most: MOST_EXPERTS });
  const groups = readGroups(config, keys, experts, rankBy);
  const candidates = groups ? (experts / groups.count) * groups.kept : experts;
  const chosen = config.count(keys.chosen, undefined, { most: Math.min(candidates, MOST_CHOSEN_EXPERTS) });
  return { experts, chosen, groups, ...rule };
}
