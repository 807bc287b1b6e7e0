import type { Config } from "../checkpoint/config.js";
import type { Architecture } from "./architecture.js";
import { deepseekV2, deepseekV3 } from "./deepseek.js";
import { gptBigCode } from "./gpt-bigcode.js";
import { gpt2 } from "./gpt2.js";
import { granite } from "./granite.js";
import { llama } from "./llama.js";
import { mistral } from "./mistral.js";
import { qwen2 } from "./qwen2.js";
import { qwen3 } from "./qwen3.js";
import { qwen3Moe } from "./qwen3-moe.js";

/** By `model_type`. */
const FAMILIES: Record<string, (config: Config) => Architecture> = {
  deepseek_v2: deepseekV2,
  deepseek_v3: deepseekV3,
  gpt2,
  gpt_bigcode: gptBigCode,
  granite,
  kimi_k2: deepseekV3,
  llama,
  mistral,
  qwen2,
  qwen3,
  qwen3_moe: qwen3Moe,
};

export function readArchitecture(config: Config): Architecture & { name: string } {
  const name = config.choice("model_type", Object.keys(FAMILIES));
  return { name, ...FAMILIES[name](config) };
}
