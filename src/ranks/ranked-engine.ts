import type { MessagePort } from "node:worker_threads";
import type { Logger } from "pino";
import type {
  Engine,
  EngineFailure,
  EngineInfo,
  Generation,
  GenerationEvent,
  GenerationRequest,
  StepReport,
} from "../engine/api.js";
import { Generations } from "../engine/generations.js";
import type { Command, Update } from "../engine/step-loop.js";
import { ring, Word } from "./control.js";
import type { Nodes } from "./nodes/nodes.js";
import type { RankWorkers } from "./rank-workers.js";
import { findStuckRanks, watchSteps } from "./watchdog.js";
import type { RankFault } from "./worker.js";

export interface RankedEngineOptions {
  info: EngineInfo;
  ranks: RankWorkers;
  nodes?: Nodes;
  /** To the scheduler on rank 0. */
  port: MessagePort;
  stepTimeoutSeconds: number;
  logger: Logger;
}

/** Node accepts one connection in each turn of its event loop, so under load the turns must stay short. */
const EVENTS_PER_TURN = 32;

/** The engine's face on the HTTP thread. */
export class RankedEngine implements Engine {
  readonly info: EngineInfo;
  failure: EngineFailure | undefined;
  private readonly generations: Generations;
  private readonly stepListeners: ((report: StepReport) => void)[] = [];
  private readonly failureListeners: ((failure: EngineFailure) => void)[] = [];
  private readonly stopWatching: () => void;
  /** Why no generation can run any more. */
  private refusal: string | undefined;
  private deliveryPending = false;

  constructor(private readonly options: RankedEngineOptions) {
    const { ranks, port } = options;
    this.info = options.info;
    const send = (command: Command): void => {
      if (this.refusal !== undefined) return;
      port.postMessage(command);
      ring(ranks.control, Word.doorbell);
    };
    this.generations = new Generations(send, this.info.vocabularySize, ranks.control.subarray(Word.doorbell));
    port.on("message", ({ entries, report }: Update) => {
      if (this.refusal !== undefined) return;
      this.generations.read(entries);
      for (const listener of this.stepListeners) listener(report);
      this.deliverSoon();
    });
    ranks.on("fault", (rank, fault) => this.fail(rank, fault));
    this.stopWatching = watchSteps(ranks.control, options.stepTimeoutSeconds, () => this.failStuckRank());
  }

  generate(request: GenerationRequest, listener: (event: GenerationEvent) => void): Generation {
    const generation = this.generations.start(request, listener);
    if (this.refusal !== undefined) this.refuse(this.refusal);
    return generation;
  }

  onStep(listener: (report: StepReport) => void): void {
    this.stepListeners.push(listener);
  }

  onFailure(listener: (failure: EngineFailure) => void): void {
    this.failureListeners.push(listener);
  }

  async close(): Promise<void> {
    this.refuse(this.refusal ?? "The engine has been shut down.");
    await Promise.all([this.options.nodes?.close(), this.options.ranks.close()]);
    this.options.port.close();
  }

  /** Not from the message handler: a port dispatches all that arrives meanwhile before the sockets get a turn. */
  private deliverSoon(): void {
    if (this.deliveryPending) return;
    this.deliveryPending = true;
    setImmediate(() => {
      this.deliveryPending = false;
      if (this.generations.deliver(EVENTS_PER_TURN)) this.deliverSoon();
    });
  }

  private refuse(message: string): void {
    this.refusal = message;
    this.stopWatching();
    this.generations.failAll(message);
    this.deliverSoon();
  }

  private async failStuckRank(): Promise<void> {
    const { ranks, stepTimeoutSeconds } = this.options;
    if (!ranks.abort()) return;
    const stuck = await findStuckRanks(ranks);
    const doubt = stuck.length === 1 ? "" : ", though it may have been waiting for another rank";
    const advice = "If steps are just that slow, raise --step-timeout or lower --max-num-batched-tokens.";
    this.fail(stuck[0] ?? 0, { message: `it did not finish a step within ${stepTimeoutSeconds} s${doubt}. ${advice}` });
  }

  private fail(rank: number, { message, stack }: RankFault): void {
    const failure = { rank, message };
    this.failure = failure;
    this.options.logger.fatal({ rank, stack }, `Rank ${rank} failed: ${message}`);
    this.options.ranks.abort();
    this.options.nodes?.fail(message, rank);
    this.refuse(`The engine has stopped, because rank ${rank} failed.`);
    for (const listener of this.failureListeners) listener(failure);
  }
}
