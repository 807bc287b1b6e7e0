import type { Config } from "../checkpoint/config.js";
import type { Architecture } from "./architecture.js";
import { deepseekV2, deepseekV3 } from "./deepseek.js";
import { gptBigCode } from "./gpt-bigcode.js";
import { gpt2 } from "./gpt2.js";
import { granite } from "./granite.js";
import { kimiLinear } from "./kimi-linear.js";
import { llama } from "./llama.js";
import { mistral } from "./mistral.js";
import { qwen2 } from "./qwen2.js";
import { qwen3 } from "./qwen3.js";
import { qwen3Moe } from "./qwen3-moe.js";
import { qwen3Next, qwen35, qwen35Moe } from "./qwen3-next.js";

/** By `model_type`. */
const FAMILIES: Record<string, (config: Config) => Architecture> = {
  deepseek_v2: deepseekV2,
  deepseek_v3: deepseekV3,
  gpt2,
  gpt_bigcode: gptBigCode,
  granite,
  kimi_k2: deepseekV3,
  kimi_linear: kimiLinear,
  llama,
  mistral,
  qwen2,
  qwen3,
  qwen3_5: qwen35,
  qwen3_5_moe: qwen35Moe,
  qwen3_5_moe_text: qwen35Moe,
  qwen3_5_text: qwen35,
  qwen3_next: qwen3Next,
  qwen3_moe: qwen3Moe,
};

export function readArchitecture(config: Config): Architecture & { name: string } {
  const name = config.choice("model_type", Object.keys(FAMILIES));
  return { name, ...FAMILIES[name](config) };
}
