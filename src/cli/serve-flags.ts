import { existsSync } from "node:fs";
import { Command, InvalidArgumentError, Option } from "commander";
import { isJsonObject, type JsonObject } from "../checkpoint/json.js";
import { DEFAULT_MAX_QUEUED_REQUESTS } from "../http/limits.js";
import { REASONING_PARSERS, type ReasoningParserName } from "../text/reply/reasoning.js";
import { TOOL_PARSER_NAMES, type ToolParserName } from "../text/tools/formats.js";
import { integerFrom, jsonObject, listOf, numberWhere, tryJson } from "./values.js";

export const DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";

export interface ServeFlags {
  model: string;
  revision?: string;
  downloadDir?: string;
  loadFormat: "auto" | "safetensors" | "dummy";
  hfOverrides?: JsonObject;
  quantization?: "fp8";
  dtype: "auto" | "bfloat16" | "float16" | "half" | "float32";
  chatTemplate?: string;
  defaultChatTemplateKwargs?: JsonObject;
  toolCallParser?: ToolParserName;
  reasoningParser?: ReasoningParserName;

  device: "auto" | "cpu" | "cuda";
  deviceIds?: number[];
  tensorParallelSize: number;
  enableExpertParallel?: boolean;
  threads?: number;
  kernels?: string;
  enforceEager?: boolean;
  deterministic?: boolean;

  maxModelLen?: number | "auto";
  maxNumSeqs?: number;
  maxNumBatchedTokens?: number;
  gpuMemoryUtilization: number;
  blockSize: number;
  numGpuBlocksOverride?: number;
  kvCacheDtype: "auto" | "fp8" | "fp8_e4m3";
  enablePrefixCaching: boolean;
  stepTimeout?: number;

  host: string;
  port: number;
  servedModelName?: string[];
  apiKey?: string[];
  allowedOrigins?: string[];
  sslKeyfile?: string;
  sslCertfile?: string;
  maxNumQueuedReqs: number;
  shutdownTimeout: number;

  /** The flags of vLLM's that were given and have no effect. */
  ignored: string[];
}

/** Common in vLLM's command lines, and either always so here or without a counterpart. */
const IGNORED_FLAGS = [
  "--disable-custom-all-reduce",
  "--disable-log-requests",
  "--disable-log-stats",
  "--disable-uvicorn-access-log",
  "--distributed-executor-backend <name>",
  "--enable-auto-tool-choice",
  "--enable-chunked-prefill",
  "--enable-log-requests",
  "--enable-prompt-tokens-details",
  "--no-enable-chunked-prefill",
  "--no-enable-log-requests",
  "--seed <number>",
  "--swap-space <gibibytes>",
  "--trust-remote-code",
  "--uvicorn-log-level <level>",
];

const SHORT_FLAGS = new Map([
  ["-tp", "--tensor-parallel-size"],
  ["-ep", "--enable-expert-parallel"],
  ["-pp", "--pipeline-parallel-size"],
]);

/** Rewrites what vLLM accepts and commander does not: `--a_b`, `-tp`, and `--flag.key value` for `--flag {"key":value}`. */
export function normalizeServeArguments(words: readonly string[]): string[] {
  const normal: string[] = [];
  for (let at = 0; at < words.length; at++) {
    const parts = /^(-[\w-]+)((?:\.[\w-]+)*)(?:=(.*))?$/s.exec(words[at]);
    const flag = parts?.[1].startsWith("--") ? parts[1].replaceAll("_", "-") : SHORT_FLAGS.get(parts?.[1] ?? "");
    if (!parts || !flag) {
      normal.push(words[at]);
    } else if (parts[2]) {
      const text = parts[3] ?? words[++at] ?? "";
      const keys = parts[2].slice(1).split(".");
      normal.push(flag, JSON.stringify(keys.reduceRight((inner, key) => ({ [key]: inner }), tryJson(text) ?? text)));
    } else {
      normal.push(parts[3] === undefined ? flag : `${flag}=${parts[3]}`);
    }
  }
  return normal;
}

function merge(earlier: unknown, later: unknown): unknown {
  if (!isJsonObject(earlier) || !isJsonObject(later)) return later;
  const merged = Object.entries(later).map(([key, value]) => [key, merge(earlier[key], value)]);
  return { ...earlier, ...Object.fromEntries(merged) };
}

function mergedJson(text: string, earlier?: JsonObject): JsonObject {
  return merge(earlier, jsonObject(text)) as JsonObject;
}

function origins(text: string): string[] {
  const list = text.startsWith("[") ? tryJson(text) : text.split(",");
  if (Array.isArray(list) && list.every((origin) => typeof origin === "string")) return list;
  throw new InvalidArgumentError('Expected origins, or a JSON list of them such as ["https://example.com"].');
}

function nonEmpty(text: string): string[] {
  if (text.trim() === "") throw new InvalidArgumentError("It is empty.");
  return [text];
}

/** For a file that is read only after the model has loaded. */
function existingFile(path: string): string {
  if (!existsSync(path)) throw new InvalidArgumentError("There is no such file.");
  return path;
}

function choice(flags: string, description: string, choices: string[]): Option {
  return new Option(flags, description).choices(choices).default(choices[0]);
}

const count = integerFrom(1);

function addModelFlags(command: Command): void {
  command
    .optionsGroup("Model:")
    .option("--model <model>", "the same as the argument")
    .option("--revision <name>", "a branch, tag or commit on the hub")
    .option("--download-dir <folder>", "where to keep downloads (default: the Hugging Face cache)")
    .addOption(choice("--load-format <format>", "dummy makes random weights", ["auto", "safetensors", "dummy"]))
    .option("--hf-overrides <json>", "replace keys of config.json", mergedJson)
    .addOption(new Option("-q, --quantization <format>", "quantise a 16-bit checkpoint while loading").choices(["fp8"]))
    .addOption(
      choice("--dtype <type>", "16-bit types compute in bfloat16; float32 needs the CPU", [
        "auto",
        "bfloat16",
        "float16",
        "half",
        "float32",
      ]),
    )
    .option("--chat-template <template>", "a Jinja file or the template itself")
    .option("--default-chat-template-kwargs <json>", "variables for the chat template", mergedJson)
    .addOption(new Option("--tool-call-parser <name>", "(default: from the chat template)").choices(TOOL_PARSER_NAMES))
    .addOption(
      new Option("--reasoning-parser <name>", "(default: from the chat template)").choices(
        Object.keys(REASONING_PARSERS),
      ),
    );
}

function addDeviceFlags(command: Command): void {
  command
    .optionsGroup("Device:")
    .addOption(choice("--device <kind>", "auto takes CUDA if there is a suitable card", ["auto", "cpu", "cuda"]))
    .option(
      "--device-ids <cards...>",
      "each rank's CUDA card",
      listOf((text) => text.split(",").map(integerFrom(0))),
    )
    .option(
      "--tensor-parallel-size <ranks>",
      "split the model over this many ranks; also -tp (default: 1)",
      integerFrom(1, 256),
    )
    .addOption(choice("--pipeline-parallel-size <stages>", "", ["1"]).hideHelp())
    .option("--enable-expert-parallel", "give each tensor rank whole experts, not a slice of every one; also -ep")
    .addOption(new Option("--no-enable-expert-parallel").hideHelp())
    .option(
      "--threads <count>",
      "CPU threads for each rank (default: the available cores, divided)",
      integerFrom(1, 1024),
    )
    .option("--kernels <name>", "avx2 or portable on CPU, generic on CUDA (default: the fastest)")
    .option("--deterministic", "make results independent of the load on CUDA (env: VLLM_BATCH_INVARIANT=1)")
    .option("--enforce-eager", "capture no CUDA graphs")
    .addOption(new Option("--no-enforce-eager").hideHelp());
}

function addEngineFlags(command: Command): void {
  const context = (text: string): number | "auto" => (["auto", "-1"].includes(text) ? "auto" : integerFrom(2)(text));
  const fraction = numberWhere((value) => value > 0 && value <= 1, "a fraction above 0, up to 1");
  const blockSize = numberWhere(
    (value) => [1, 2, 4, 8, 16, 32, 64, 128, 256].includes(value),
    "a power of two up to 256",
  );
  command
    .optionsGroup("Engine:")
    .option("--max-model-len <tokens>", "prompt plus reply (default: the model's, or what fits)", context)
    .option("--max-num-seqs <count>", "sequences that run at once (default: by device)", integerFrom(1, 2 ** 16))
    .option("--max-num-batched-tokens <tokens>", "tokens in a step (default: by device)", integerFrom(1, 2 ** 20))
    .option("--gpu-memory-utilization <fraction>", "the share of each card to use", fraction, 0.92)
    .option("--block-size <tokens>", "tokens in a KV block", blockSize, 16)
    .option("--num-gpu-blocks-override <blocks>", "the KV cache's size, on any device", count)
    .addOption(choice("--kv-cache-dtype <type>", "fp8 halves the KV cache", ["auto", "fp8", "fp8_e4m3"]))
    .addOption(new Option("--enable-prefix-caching").default(true).hideHelp())
    .option("--no-enable-prefix-caching", "compute every prompt in full")
    .addOption(
      new Option("--step-timeout <seconds>", "a longer step is a hang (default: 60 on CUDA, 300 on CPU)")
        .argParser(numberWhere((value) => value > 0, "seconds above 0"))
        .env("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"),
    );
}

function addServerFlags(command: Command): void {
  command
    .optionsGroup("Server:")
    .option("--host <address>", "0.0.0.0 listens on every interface", "127.0.0.1")
    .option("--port <port>", "0 picks a free one", integerFrom(0, 65_535), 8000)
    .option("--served-model-name <names...>", "what clients call the model (default: the argument)", listOf(nonEmpty))
    .option("--api-key <keys...>", "require one of these keys (env: VLLM_API_KEY)", listOf(nonEmpty))
    .option("--allowed-origins <origins...>", "allow browsers' requests from these, or from *", listOf(origins))
    .option("--ssl-keyfile <file>", "serve HTTPS with this key", existingFile)
    .option("--ssl-certfile <file>", "and this certificate", existingFile)
    .option(
      "--max-num-queued-reqs <count>",
      "sequences that may wait; more get a 503",
      integerFrom(0),
      DEFAULT_MAX_QUEUED_REQUESTS,
    )
    .option(
      "--shutdown-timeout <seconds>",
      "how long open requests get after SIGTERM",
      numberWhere(Number.isFinite, "seconds"),
      30,
    );
}

export function serveCommand(serve: (flags: ServeFlags) => Promise<void>): Command {
  const command: Command = new Command("serve")
    .description("serve a model through an OpenAI-style API")
    .argument("[model]", `a folder, hub id or catalogue name (default: ${DEFAULT_MODEL} in FP8)`)
    .showHelpAfterError("`octavo serve --help` lists the flags.");
  for (const addFlags of [addModelFlags, addDeviceFlags, addEngineFlags, addServerFlags]) addFlags(command);
  const ignored: string[] = [];
  for (const option of IGNORED_FLAGS.map((flags) => new Option(flags).hideHelp())) {
    command.addOption(option).on(`option:${option.name()}`, () => ignored.push(`--${option.name()}`));
  }

  return command.action((argument: string | undefined, given: Partial<ServeFlags>) => {
    if (argument !== undefined && given.model !== undefined && argument !== given.model) {
      command.error(`error: both ${argument} and --model ${given.model} name a model. Drop one.`);
    }
    if (!given.sslKeyfile !== !given.sslCertfile) command.error("error: give both --ssl-keyfile and --ssl-certfile.");
    const { deviceIds, tensorParallelSize = deviceIds?.length ?? 1 } = given;
    if (deviceIds && deviceIds.length !== tensorParallelSize) {
      command.error(`error: give --device-ids one card for each of the ${tensorParallelSize} ranks.`);
    }
    const model = argument ?? given.model;
    const environmentKey = process.env.VLLM_API_KEY;
    return serve({
      ...(given as ServeFlags),
      model: model ?? DEFAULT_MODEL,
      quantization: model === undefined ? "fp8" : given.quantization,
      apiKey: given.apiKey ?? (environmentKey ? [environmentKey] : undefined),
      deterministic: given.deterministic ?? process.env.VLLM_BATCH_INVARIANT === "1",
      tensorParallelSize,
      ignored,
    });
  });
}
