import { type DeviceOptions, type Group, loadAddon } from "../program/addon.js";
import { setUpNccl } from "./nccl.js";
import type { Nodes } from "./nodes/nodes.js";
import type { Placement } from "./placement.js";
import type { RankWorkers } from "./rank-workers.js";
import { type GroupMembers, listGroups, type Topology } from "./topology.js";

export interface Membership {
  /** What each of this node's ranks opens its device with. */
  ranks: Pick<DeviceOptions, "groups" | "ncclLibrary" | "ncclHostId">[];
  /** Call once all have. */
  joined?(): void;
}

/** How a rank reaches the others in one group, by its position there. */
type Route = (position: number) => Partial<Group>;

/** A socket between each two members. One that leads to another node goes through that node's link. */
function connectSockets({ name, ranks }: GroupMembers, local: readonly number[], nodes?: Nodes): Route {
  const sockets = ranks.map(() => new Int32Array(ranks.length));
  for (let a = 0; a < ranks.length; a++) {
    for (let b = 0; b < a; b++) {
      const [hasA, hasB] = [local.includes(ranks[a]), local.includes(ranks[b])];
      if (!hasA && !hasB) continue;
      [sockets[a][b], sockets[b][a]] = loadAddon().createSocketPair();
      if (hasA !== hasB) nodes?.attach(`${name}-${ranks[a]}-${ranks[b]}`, hasA ? sockets[b][a] : sockets[a][b]);
    }
  }
  return (position) => ({ sockets: sockets[position] });
}

function routeOnCpu(group: GroupMembers, local: readonly number[], nodes?: Nodes): Route {
  const sharesMemory = group.name === "tensor" && group.ranks.every((rank) => local.includes(rank));
  if (!sharesMemory) return connectSockets(group, local, nodes);
  const state = new Uint8Array(new SharedArrayBuffer(loadAddon().groupStateBytes));
  return () => ({ state });
}

/** Node 0 makes the ids. Each holds the random number that admits a rank to its group, so they travel only encrypted. */
async function routeOnCards(count: number, ranks: RankWorkers, library: string, nodes?: Nodes): Promise<Route[]> {
  const makeId = (): Promise<Uint8Array> => ranks.call(0, "createNcclId", library);
  let ids = await Promise.all(Array.from({ length: ranks.members[0] === 0 ? count : 0 }, makeId));
  if (nodes) ids = (await nodes.share(ids.map((id) => [...id])))[0].map((bytes) => Uint8Array.from(bytes));
  return ids.map((ncclId) => () => ({ ncclId }));
}

/** Gives this node's ranks what they need to meet the others. */
export async function formGroups(
  ranks: RankWorkers,
  topology: Topology,
  { kind, cards }: Placement,
  nodes?: Nodes,
): Promise<Membership> {
  const groups = listGroups(topology);
  const nccl = kind === "cuda" && groups.length > 0 ? await setUpNccl(cards, nodes?.settings) : undefined;
  const routes = nccl
    ? await routeOnCards(groups.length, ranks, nccl.ranks[0].ncclLibrary, nodes)
    : groups.map((group) => routeOnCpu(group, ranks.members, nodes));
  const groupsOf = (rank: number): [string, Group][] =>
    groups.flatMap(({ name, ranks: members }, index) => {
      const position = members.indexOf(rank);
      return position < 0 ? [] : [[name, { rank: position, size: members.length, ...routes[index](position) }]];
    });
  return {
    ranks: ranks.members.map((rank, index) => ({ groups: Object.fromEntries(groupsOf(rank)), ...nccl?.ranks[index] })),
    joined: nccl?.removeCopies,
  };
}
