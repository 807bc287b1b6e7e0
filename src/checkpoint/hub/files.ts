import { UserError } from "../../errors.js";
import { readJson } from "../json.js";

export const CONFIG_FILE = "config.json";
export const INDEX_FILE = "model.safetensors.index.json";
export const SINGLE_WEIGHTS_FILE = "model.safetensors";

/** What the server reads besides the config and the weights, where a repository has it. */
export const OPTIONAL_FILES = [
  "generation_config.json",
  "tokenizer.json",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "chat_template.jinja",
  "chat_template.json",
];

export async function shardNames(indexPath: string): Promise<string[]> {
  const names = [...new Set(Object.values((await readJson(indexPath)).weight_map ?? {}))];
  if (names.length === 0 || names.some((name) => typeof name !== "string")) {
    throw new UserError(`${indexPath} has no weight_map from tensor names to file names.`);
  }
  return names;
}
