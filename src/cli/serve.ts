import { once } from "node:events";
import { existsSync } from "node:fs";
import { createServer } from "node:net";
import { setTimeout } from "node:timers/promises";
import type { Logger } from "pino";
import type { Engine } from "../engine/api.js";
import { UserError } from "../errors.js";
import type { HttpServer } from "../http/server.js";
import { createLogger } from "../log.js";
import { ensureAddonBuilt } from "../program/installed-addon.js";
import { type Model, startEngine } from "../ranks/start.js";
import type { TextModel } from "../text/text-model.js";
import type { ServeFlags } from "./serve-flags.js";
import { VERSION } from "./version.js";

/** How long a failed server goes on answering 503, so that probes and scrapes see why it went. */
const FAILED_LINGER_MS = 2000;
/** npm passes on a Ctrl-C that the terminal has delivered already. */
const SIGNAL_ECHO_SECONDS = 0.5;

/** Fails before a long load rather than after it. The port is released at once: an open one would draw traffic. */
async function checkPortIsFree({ host, port }: ServeFlags): Promise<void> {
  const probe = createServer().listen(port, host);
  try {
    await once(probe, "listening");
  } catch (error) {
    throw new UserError(
      `Cannot listen on ${host}:${port} (${(error as Error).message}). Pick another --port or --host.`,
    );
  }
  probe.close();
}

async function findModel(flags: ServeFlags, logger: Logger): Promise<Model> {
  const [{ resolveModelFolder }, { findInCatalogue }, { readModelSource }, { summarizeModel }] = await Promise.all([
    import("../checkpoint/hub/resolve.js"),
    import("../model/catalogue.js"),
    import("../model/source.js"),
    import("../model/summary.js"),
  ]);
  const { model: name, revision, downloadDir } = flags;
  const dummy = flags.loadFormat === "dummy";
  const known = existsSync(name) ? undefined : findInCatalogue(name);
  const hubName = known && !name.includes("/") ? known.hubId : name;
  const readModel = async (folder?: string): Promise<Model> => {
    const source = await readModelSource({ folder, name, dummy, overrides: flags.hfOverrides });
    return { source, summary: summarizeModel(source) };
  };
  if (known && dummy) return readModel();
  const options = { revision, downloadDir, weights: !dummy, logger, checkConfig: readModel };
  return readModel(await resolveModelFolder(hubName, options));
}

async function loadText({ source }: Model, flags: ServeFlags): Promise<TextModel> {
  const { loadTextModel } = await import("../text/text-model.js");
  const { chatTemplate, toolCallParser, reasoningParser } = flags;
  return loadTextModel({ folder: source.folder, config: source.config, chatTemplate, toolCallParser, reasoningParser });
}

/** This thread loads the HTTP code while CUDA initialises, and the tokenizer while the ranks load the weights. */
async function start(flags: ServeFlags, logger: Logger): Promise<{ engine: Engine; server: HttpServer }> {
  const model = findModel(flags, logger);
  let onLoading = (): void => {};
  const loading = new Promise<void>((resolve) => {
    onLoading = resolve;
  });
  const [engine, { createHttpServer }, text] = await Promise.all([
    startEngine({
      model,
      onLoading,
      logger,
      device: flags.device,
      deviceIds: flags.deviceIds,
      ranks: flags.tensorParallelSize,
      threads: flags.threads,
      kernels: flags.kernels,
      dtype: flags.dtype === "float32" ? "f32" : "bf16",
      quantize: flags.quantization === "fp8",
      kvCache: flags.kvCacheDtype === "auto" ? "auto" : "fp8",
      eager: flags.enforceEager ?? false,
      expertParallel: flags.enableExpertParallel ?? false,
      deterministic: flags.deterministic,
      blockSize: flags.blockSize,
      blockCount: flags.numGpuBlocksOverride,
      gpuMemoryUtilization: flags.gpuMemoryUtilization,
      prefixCaching: flags.enablePrefixCaching,
      maxModelLength: flags.maxModelLen === "auto" ? undefined : flags.maxModelLen,
      maxSequences: flags.maxNumSeqs,
      maxStepTokens: flags.maxNumBatchedTokens,
      stepTimeoutSeconds: flags.stepTimeout,
    }),
    model.then(() => import("../http/server.js")),
    loading.then(async () => loadText(await model, flags)),
  ]);
  for (const note of text.notes) logger.info(note);
  const { sslKeyfile: keyFile, sslCertfile: certFile } = flags;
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
    tls: keyFile && certFile ? { keyFile, certFile } : undefined,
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
  await checkPortIsFree(flags);
  await ensureAddonBuilt(logger);
  const { engine, server } = await start(flags, logger);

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
  logger.info({ url }, `Serving ${flags.model} at ${url}, ${process.uptime().toFixed(1)} s after starting`);
}
