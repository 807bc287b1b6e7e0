import { once } from "node:events";
import { MessageChannel } from "node:worker_threads";
import type { Engine } from "../engine/api.js";
import { UserError } from "../errors.js";
import { type EngineOptions, type Launched, launch } from "./launch.js";
import { Nodes } from "./nodes/nodes.js";
import { RankWorkers } from "./rank-workers.js";
import { RankedEngine } from "./ranked-engine.js";
import { ranksOfNode } from "./topology.js";

const MEMORY_ADVICE = "Lower --gpu-memory-utilization, --num-gpu-blocks-override or --max-num-batched-tokens.";

/** From here on, a failure anywhere is a fault of this node's ranks. */
async function startNode(options: EngineOptions): Promise<Launched & { ranks: RankWorkers; nodes?: Nodes }> {
  const { topology, node, rendezvous, logger } = options;
  const ranks = new RankWorkers(topology, node);
  const nodes = rendezvous && new Nodes(rendezvous, logger);
  nodes?.on("failed", ({ node, rank = ranksOfNode(topology, node)[0], message }) => ranks.fail(rank, { message }));
  const faulted = async (): Promise<never> => {
    const [rank, { message, stack }] = await once(ranks, "fault");
    if (stack) logger.debug({ rank, stack }, "Where the rank failed");
    const advice = /out of memory/i.test(message) ? `. ${MEMORY_ADVICE}` : "";
    throw new UserError(stack ? `Rank ${rank} could not start: ${message}${advice}` : message);
  };
  try {
    return { ...(await Promise.race([launch(ranks, options, nodes), faulted()])), ranks, nodes };
  } catch (error) {
    nodes?.fail(`Node ${node} could not start: ${(error as Error).message}`);
    await Promise.all([ranks.close(), nodes?.close()]);
    throw error;
  }
}

/** Node 0: starts the ranks, loads the model on each, sizes the KV cache, and resolves once steps can run. */
export async function startEngine(options: EngineOptions, onNodeLeaving: (node: number) => void): Promise<Engine> {
  const { ranks, nodes, placement, model, plan, size, stepsInFlight, steps, rankInfos } = await startNode(options);
  const { logger, prefixCaching, topology, stepTimeoutSeconds = placement.defaults.stepTimeoutSeconds } = options;
  const { limits, blockSize, speculation } = plan;
  const { port1: port, port2 } = new MessageChannel();
  const { freeRows } = placement.defaults;
  const drafts = speculation && { ...speculation, recurrent: speculation.method === "draft_model", freeRows };
  const scheduling = { ...size, limits, blockSize, prefixCaching, drafts, stages: topology.stages };
  ranks.call(0, "lead", { ...scheduling, steps, stepsInFlight }, port2, nodes?.sendSteps());
  nodes?.on("leaving", onNodeLeaving);
  const { vocabularySize } = model.summary;
  const info = {
    ...size,
    vocabularySize,
    maxSequences: limits.sequences,
    blockSize,
    mostDrafts: speculation?.most ?? 0,
    prefixCaching,
    ranks: rankInfos,
  };
  return new RankedEngine({ info, ranks, nodes, port, stepTimeoutSeconds, logger });
}

export interface HeadlessNode {
  /** Once its ranks have closed: whether node 0 stopped in good order, rather than anything failed. */
  ended: Promise<boolean>;
  /** Has node 0 finish its open requests and then stop every node. */
  askToStop(): void;
}

/** Any other node: resolves once its ranks are waiting for node 0's steps. */
export async function startHeadlessNode(options: EngineOptions): Promise<HeadlessNode> {
  const { ranks, ...started } = await startNode(options);
  const nodes = started.nodes as Nodes;
  const ending = new Promise<boolean>((resolve) => {
    nodes.on("stopped", () => resolve(true));
    ranks.on("fault", (rank, { message, stack }) => {
      options.logger.fatal({ rank, stack }, `Rank ${rank} failed: ${message}`);
      nodes.fail(message, rank);
      resolve(false);
    });
  });
  return {
    ended: ending.finally(() => Promise.all([ranks.close(), nodes.close()])),
    askToStop: () => nodes.askToStop(),
  };
}
