import { EventEmitter, once } from "node:events";
import { setTimeout } from "node:timers/promises";
import type { Logger } from "pino";
import type { Engine } from "../engine/api.js";
import { UserError } from "../errors.js";
import type { HttpServer } from "../http/server.js";
import { createLogger } from "../log.js";
import { ensureAddonBuilt } from "../program/installed-addon.js";
import type { EngineOptions } from "../ranks/launch.js";
import type { NodeSettings } from "../ranks/nodes/protocol.js";
import type { Model } from "../ranks/settings.js";
import { startEngine, startHeadlessNode } from "../ranks/start.js";
import type { TextModel } from "../text/text-model.js";
import { engineSettings } from "./engine-flags.js";
import { checkPortIsFree } from "./port.js";
import type { ServeFlags } from "./serve-flags.js";
import { readTlsFiles } from "./tls-files.js";
import { VERSION } from "./version.js";

/** How long a failed server goes on answering 503, so that probes and scrapes see why it went. */
const FAILED_LINGER_MS = 2000;
/** npm passes on a Ctrl-C that the terminal has delivered already. */
const SIGNAL_ECHO_SECONDS = 0.5;

const LEAST_SECRET_LENGTH = 32;

function readRendezvous(flags: ServeFlags): NodeSettings | undefined {
  const { nnodes: count, nodeRank: node, masterAddr: address, masterPort: port } = flags;
  if (count === 1) return undefined;
  const secret = process.env.OCTAVO_NODE_SECRET?.trim() ?? "";
  if (secret.length < LEAST_SECRET_LENGTH) {
    throw new UserError(
      `Several nodes need the same OCTAVO_NODE_SECRET, of ${LEAST_SECRET_LENGTH} random characters or more, so that ` +
        "no stranger can join them. `openssl rand -hex 32` makes one.",
    );
  }
  return { count, node, address, port, secret, joinTimeoutSeconds: flags.distributedTimeoutSeconds };
}

function engineOptions(flags: ServeFlags, logger: Logger): EngineOptions {
  const rendezvous = readRendezvous(flags);
  const dummy = flags.loadFormat === "dummy";
  const model = import("./find-model.js").then(({ findModel }) => findModel(flags, logger, dummy));
  return { ...engineSettings(flags), model, logger, version: VERSION, rendezvous };
}

async function loadText({ source }: Model, flags: ServeFlags): Promise<TextModel> {
  const { loadTextModel } = await import("../text/text-model.js");
  return loadTextModel({ ...flags, folder: source.folder, config: source.config });
}

/** This thread loads the HTTP code while CUDA initialises, and the tokenizer while the ranks load the weights. */
async function start(
  flags: ServeFlags,
  logger: Logger,
  onNodeLeaving: (node: number) => void,
): Promise<{ engine: Engine; server: HttpServer }> {
  const tls = flags.sslKeyfile && flags.sslCertfile ? readTlsFiles(flags.sslKeyfile, flags.sslCertfile) : undefined;
  const options = engineOptions(flags, logger);
  const { model } = options;
  let onLoading = (): void => {};
  const loading = new Promise<void>((resolve) => {
    onLoading = resolve;
  });
  const [engine, { createHttpServer }, text] = await Promise.all([
    startEngine({ ...options, onLoading }, onNodeLeaving),
    model.then(() => import("../http/server.js")),
    loading.then(async () => loadText(await model, flags)),
  ]);
  for (const note of text.notes) logger.info(note);
  const server = await createHttpServer({
    engine,
    text,
    logger,
    version: VERSION,
    modelRoot: flags.model,
    servedModelNames: flags.servedModelName ?? [flags.model],
    apiKeys: flags.apiKey,
    allowedOrigins: flags.allowedOrigins,
    maxQueuedRequests: flags.maxNumQueuedReqs,
    maxLogprobs: flags.maxLogprobs,
    tls,
    defaultTemplateVariables: flags.defaultChatTemplateKwargs,
  });
  return { engine, server };
}

function onStopSignal(listener: (signal: string) => void): void {
  let lastAt = -Infinity;
  for (const signal of ["SIGTERM", "SIGINT"]) {
    process.on(signal, () => {
      if (process.uptime() - lastAt < SIGNAL_ECHO_SECONDS) return;
      lastAt = process.uptime();
      listener(signal);
    });
  }
}

/** Serves until a signal or a rank's failure, and then ends the process. */
export async function serve(flags: ServeFlags): Promise<void> {
  let onSignal: (signal: string) => void = () => process.exit(0);
  onStopSignal((signal) => onSignal(signal));
  const logger = await createLogger();
  if (flags.ignored.length > 0) logger.info(`These flags have no effect in Octavo: ${flags.ignored.join(", ")}`);
  if (["float16", "half"].includes(flags.dtype)) logger.info(`--dtype ${flags.dtype} computes in bfloat16`);
  if (!flags.headless) await checkPortIsFree(flags.host, flags.port);
  await ensureAddonBuilt(logger);
  if (flags.headless) {
    const node = await startHeadlessNode(engineOptions(flags, logger));
    onSignal = (signal): void => {
      logger.info(`${signal}: this node works on until node 0 has finished its requests. A second signal ends it now.`);
      onSignal = (): void => process.exit(1);
      node.askToStop();
    };
    logger.info(`Node ${flags.nodeRank} is ready, ${process.uptime().toFixed(1)} s after starting`);
    process.exit((await node.ended) ? 0 : 1);
  }
  const leaving = new EventEmitter();
  const nodeLeft = once(leaving, "node");
  const { engine, server } = await start(flags, logger, (node) => leaving.emit("node", node));

  const exitAfter = async (timeoutSeconds: number): Promise<void> => {
    await server.shutdown(timeoutSeconds);
    await engine.close();
    process.exit(engine.failure ? 1 : 0);
  };
  const exitFailed = (): void => void setTimeout(FAILED_LINGER_MS).then(() => exitAfter(0));
  if (engine.failure) exitFailed();
  engine.onFailure(exitFailed);

  const url = await server.listen(flags.host, flags.port);
  onSignal = (signal): void => {
    logger.info(`${signal}: open requests have ${flags.shutdownTimeout} s to finish. A second signal ends them now.`);
    onSignal = (): void => void exitAfter(0);
    exitAfter(flags.shutdownTimeout);
  };
  nodeLeft.then(([node]) => {
    logger.info(`Node ${node} was told to stop: open requests have ${flags.shutdownTimeout} s to finish.`);
    exitAfter(flags.shutdownTimeout);
  });
  logger.info({ url }, `Serving ${flags.model} at ${url}, ${process.uptime().toFixed(1)} s after starting`);
}
