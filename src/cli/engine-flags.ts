/** The flags that decide where and how the model runs. */

import { type Command, Option } from "commander";
import type { JsonObject } from "../checkpoint/json.js";
import { readSpeculativeConfig, type SpeculativeConfig } from "../drafters/config.js";
import type { MethodName } from "../quant/method-names.js";
import type { EngineSettings } from "../ranks/settings.js";
import { choice, integerFrom, listOf, mergedJson, numberWhere } from "./values.js";

export interface EngineFlags {
  quantization?: MethodName;
  blockActivationScales: "token" | "vector";
  dtype: "auto" | "bfloat16" | "float16" | "half" | "float32";

  device: "auto" | "cpu" | "cuda";
  deviceIds?: number[];
  tensorParallelSize: number;
  pipelineParallelSize: number;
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
  speculativeConfig?: JsonObject;
  /** What that says. */
  speculative: SpeculativeConfig;

  nnodes: number;
  nodeRank: number;
  masterAddr: string;
  masterPort: number;
  headless?: boolean;
  distributedTimeoutSeconds: number;
}

const count = integerFrom(1);

function addDeviceFlags(command: Command): void {
  command
    .optionsGroup("Device:")
    .addOption(choice("--device <kind>", "auto takes CUDA if there is a suitable card", ["auto", "cpu", "cuda"]))
    .option(
      "--device-ids <cards...>",
      "the CUDA card of each rank on this node",
      listOf((text) => text.split(",").map(integerFrom(0))),
    )
    .option(
      "--tensor-parallel-size <ranks>",
      "split each layer over this many ranks; also -tp (default: 1)",
      integerFrom(1, 256),
    )
    .option(
      "--pipeline-parallel-size <stages>",
      "split the layers into this many stages; also -pp",
      integerFrom(1, 64),
      1,
    )
    .option("--enable-expert-parallel", "give each tensor rank whole experts, not a slice of every one; also -ep")
    .addOption(new Option("--no-enable-expert-parallel").hideHelp())
    .option(
      "--threads <count>",
      "CPU threads for each rank (default: the available cores, divided)",
      integerFrom(1, 1024),
    )
    .option("--kernels <name>", "avx512, avx2 or portable on CPU, generic on CUDA (default: the fastest)")
    .option("--deterministic", "make results independent of the load on CUDA (env: VLLM_BATCH_INVARIANT=1)")
    .option("--enforce-eager", "capture no CUDA graphs")
    .addOption(new Option("--no-enforce-eager").hideHelp());
}

function addSchedulerFlags(command: Command): void {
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
    .option("--speculative-config <json>", 'how to draft tokens; also -sc (default: {"method":"ngram"})', mergedJson)
    .addOption(
      new Option("--step-timeout <seconds>", "a longer step is a hang (default: 60 on CUDA, 300 on CPU)")
        .argParser(numberWhere((value) => value > 0, "seconds above 0"))
        .env("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"),
    );
}

function addNodeFlags(command: Command): void {
  command
    .optionsGroup("Several nodes (each needs the same OCTAVO_NODE_SECRET):")
    .option("--nnodes <count>", "machines that share the ranks equally", integerFrom(1, 256), 1)
    .option("--node-rank <node>", "which of them this is; node 0 serves the API", integerFrom(0, 255), 0)
    .option("--master-addr <address>", "where node 0 waits for the others", "127.0.0.1")
    .option("--master-port <port>", "and on which port", integerFrom(1, 65_535), 29_501)
    .option("--headless", "serve no API, as every node but node 0")
    .option(
      "--distributed-timeout-seconds <seconds>",
      "how long nodes wait for each other to join",
      integerFrom(1, 2e6),
      600,
    );
}

export function addEngineFlags(command: Command): void {
  for (const addFlags of [addDeviceFlags, addSchedulerFlags, addNodeFlags]) addFlags(command);
}

/** Fills in the flags that follow from others, and refuses those that contradict each other. */
export function settleEngineFlags(command: Command, given: EngineFlags & { loadFormat: string }): Partial<EngineFlags> {
  const { deviceIds, pipelineParallelSize: stages, nnodes, nodeRank } = given;
  const implied = deviceIds ? Math.ceil((deviceIds.length * nnodes) / stages) : 1;
  const { tensorParallelSize = implied, deterministic = process.env.VLLM_BATCH_INVARIANT === "1" } = given;
  const ranks = tensorParallelSize * stages;
  if (ranks % nnodes !== 0) {
    command.error(
      `error: --tensor-parallel-size times --pipeline-parallel-size is ${ranks}, which ${nnodes} nodes cannot share equally. Try -pp ${nnodes}, with -tp set to the cards of one node.`,
    );
  }
  if (deviceIds && deviceIds.length !== ranks / nnodes) {
    command.error(`error: give --device-ids one card for each of the ${ranks / nnodes} ranks on this node.`);
  }
  if (nodeRank >= nnodes) command.error(`error: --node-rank must be below --nnodes, which is ${nnodes}.`);
  if (given.headless && nodeRank === 0)
    command.error("error: node 0 serves the API. Drop --headless, or give --node-rank.");
  // Random weights loop, and a lookup would flatter their timings.
  const looksUp = stages === 1 && given.loadFormat !== "dummy";
  const speculative = readSpeculativeConfig(given.speculativeConfig ?? { method: looksUp ? "ngram" : "none" });
  if (speculative.speculation && stages > 1) {
    command.error("error: a pipeline cannot speculate. Drop --speculative-config or --pipeline-parallel-size.");
  }
  return { tensorParallelSize, deterministic, speculative, headless: nodeRank > 0 };
}

export function engineSettings(flags: EngineFlags): EngineSettings {
  const { tensorParallelSize: tensorRanks, pipelineParallelSize: stages, nnodes: nodes } = flags;
  return {
    topology: { tensorRanks, stages, nodes },
    node: flags.nodeRank,
    ranks: (tensorRanks * stages) / nodes,
    device: flags.device,
    deviceIds: flags.deviceIds,
    threads: flags.threads,
    kernels: flags.kernels,
    dtype: flags.dtype === "float32" ? "f32" : "bf16",
    choices: {
      quantize: flags.quantization === "fp8",
      vectorInputs: flags.blockActivationScales === "vector",
      kvCache: flags.kvCacheDtype === "auto" ? "auto" : "fp8",
      blockSize: flags.blockSize,
      eager: flags.enforceEager ?? false,
      expertParallel: flags.enableExpertParallel ?? false,
      deterministic: flags.deterministic,
      speculation: flags.speculative.speculation,
    },
    blockCount: flags.numGpuBlocksOverride,
    gpuMemoryUtilization: flags.gpuMemoryUtilization,
    prefixCaching: flags.enablePrefixCaching,
    maxModelLength: flags.maxModelLen === "auto" ? undefined : flags.maxModelLen,
    maxSequences: flags.maxNumSeqs,
    maxStepTokens: flags.maxNumBatchedTokens,
    stepTimeoutSeconds: flags.stepTimeout,
  };
}
