import type { RankGroup } from "../layers/shard.js";
import type { GroupName } from "../program/ops.js";

/** How the model is split. Ranks are numbered stage by stage, and each node holds an equal run of them. */
export interface Topology {
  tensorRanks: number;
  stages: number;
  nodes: number;
}

/** Where a rank stands in each of its groups. */
export type RankPlace = Record<GroupName, RankGroup>;

function countRanks({ tensorRanks, stages }: Topology): number {
  return tensorRanks * stages;
}

export function ranksOfNode(topology: Topology, node: number): number[] {
  const count = countRanks(topology) / topology.nodes;
  return Array.from({ length: count }, (_, index) => node * count + index);
}

export function nodeOfRank(topology: Topology, rank: number): number {
  return Math.floor((rank * topology.nodes) / countRanks(topology));
}

/** Rank 0 is in the last stage, so that tokens are drawn where the scheduler is, and only steps have to travel. */
export function placeOfRank({ tensorRanks, stages }: Topology, rank: number): RankPlace {
  return {
    tensor: { rank: rank % tensorRanks, size: tensorRanks },
    pipeline: { rank: stages - 1 - Math.floor(rank / tensorRanks), size: stages },
  };
}

export interface GroupMembers {
  name: GroupName;
  /** In their order within the group. */
  ranks: number[];
}

/** Every group of several ranks, in the same order on every node. */
export function listGroups(topology: Topology): GroupMembers[] {
  const groups = new Map<string, GroupMembers>();
  for (let rank = 0; rank < countRanks(topology); rank++) {
    const place = placeOfRank(topology, rank);
    for (const [name, across] of [
      ["tensor", place.pipeline],
      ["pipeline", place.tensor],
    ] as const) {
      const key = `${name} ${across.rank}`;
      const group = groups.get(key) ?? { name, ranks: [] };
      group.ranks[place[name].rank] = rank;
      groups.set(key, group);
    }
  }
  return [...groups.values()].filter(({ ranks }) => ranks.length > 1);
}
