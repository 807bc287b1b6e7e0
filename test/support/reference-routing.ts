/** Routing in float64, written from the maths with nothing from src/. */

export interface RoutingRule {
  chosen: number;
  scores: "softmax" | "sigmoid";
  groups?: { count: number; kept: number; rankBy: "best" | "bestTwo" };
  normalize: boolean;
  scale: number;
}

export const sigmoid = (x: number) => 1 / (1 + Math.exp(-x));
const total = (values: number[]) => values.reduce((sum, value) => sum + value, 0);

/** The sort is stable, so equal keys go to the lower index. */
const bestFirst = (keys: number[]) => [...keys.keys()].sort((a, b) => keys[b] - keys[a]);

/** The weight of each chosen expert. */
export function referenceRouting(rule: RoutingRule, logits: ArrayLike<number>, bias?: ArrayLike<number>) {
  const { count, kept, rankBy } = rule.groups ?? { count: 1, kept: 1, rankBy: "best" };
  const powers = Array.from(logits, Math.exp);
  const sum = total(powers);
  const scores = rule.scores === "softmax" ? powers.map((power) => power / sum) : Array.from(logits, sigmoid);
  const keys = scores.map((score, expert) => score + (bias?.[expert] ?? 0));
  const size = keys.length / count;
  const groupKeys = Array.from({ length: count }, (_, group) => {
    const sorted = keys.slice(group * size, (group + 1) * size).sort((a, b) => b - a);
    return total(sorted.slice(0, rankBy === "best" ? 1 : 2));
  });
  const keptGroups = bestFirst(groupKeys).slice(0, kept);
  const candidates = bestFirst(keys).filter((expert) => keptGroups.includes(Math.floor(expert / size)));
  const chosen = candidates.slice(0, rule.chosen);
  const divisor = rule.normalize ? total(chosen.map((expert) => scores[expert])) : 1;
  return new Map(chosen.map((expert) => [expert, (rule.scale * scores[expert]) / divisor]));
}
