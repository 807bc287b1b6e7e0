import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { type JsonObject, readOptionalJson } from "../checkpoint/json.js";
import { UserError } from "../errors.js";
import { ChatTemplate } from "./chat-template.js";
import { readSamplingDefaults, type SamplingDefaults } from "./sampling-defaults.js";
import { Tokenizer } from "./tokenizer.js";
import { Vocabulary } from "./vocabulary.js";

export interface TextModelOptions {
  /** Absent for a catalogue model with dummy weights. */
  folder?: string;
  /** The parsed config.json. */
  config: JsonObject;
  /** A file's path or the template itself, in place of the checkpoint's own. */
  chatTemplate?: string;
}

/** Everything that a checkpoint says about text. */
export interface TextModel {
  /** Without one, only token-id prompts work, and each token reads as its id. */
  tokenizer?: Tokenizer;
  vocabulary: Vocabulary;
  chatTemplate?: ChatTemplate;
  endTokens: readonly number[];
  samplingDefaults: SamplingDefaults;
  /** Things that the operator should see in the log. */
  notes: readonly string[];
}

export async function loadTextModel({ folder, config, chatTemplate }: TextModelOptions): Promise<TextModel> {
  const read = async (name: string): Promise<JsonObject | undefined> =>
    folder === undefined ? undefined : readOptionalJson(join(folder, name));
  const generationConfig = (await read("generation_config.json")) ?? {};
  const samplingDefaults = readSamplingDefaults(generationConfig);
  const endTokens = [
    ...readEndTokens(generationConfig, "generation_config.json"),
    ...readEndTokens(config, "config.json"),
    ...readEndTokens((config.text_config ?? {}) as JsonObject, "config.json"),
  ];
  const definition = await read("tokenizer.json");
  if (folder === undefined || definition === undefined) {
    const vocabulary = new Vocabulary((token) => ({ bytes: Buffer.from(` ${token}`), special: false }), false);
    const notes = ["There is no tokenizer.json: prompts must be token ids, and replies spell out ids"];
    return { vocabulary, endTokens: [...new Set(endTokens)], samplingDefaults, notes };
  }

  const tokenizer = explainFailure("tokenizer.json", () => new Tokenizer(definition));
  const tokenizerConfig = { ...(await read("special_tokens_map.json")), ...(await read("tokenizer_config.json")) };
  const specialTokens = readSpecialTokens(tokenizerConfig);
  const tokenizerEnd = "eos_token" in specialTokens ? tokenizer.tokenNamed(specialTokens.eos_token) : undefined;
  if (tokenizerEnd !== undefined) endTokens.push(tokenizerEnd);

  const ownFile = join(folder, "chat_template.jinja");
  const given = chatTemplate ?? (existsSync(ownFile) ? ownFile : undefined);
  const source = given === undefined ? embeddedTemplate(tokenizerConfig.chat_template) : await readTemplate(given);
  const compile = (template: string): ChatTemplate =>
    explainFailure(
      chatTemplate === undefined ? "The model's chat template (--chat-template replaces it)" : "--chat-template",
      () => new ChatTemplate(template, specialTokens, (text) => tokenizer.neutralize(text)),
    );
  return {
    tokenizer,
    vocabulary: tokenizer.vocabulary,
    chatTemplate: source === undefined ? undefined : compile(source),
    endTokens: [...new Set(endTokens)],
    samplingDefaults,
    notes: source === undefined ? ["The model has no chat template: chat requests need --chat-template"] : [],
  };
}

function explainFailure<T>(subject: string, load: () => T): T {
  try {
    return load();
  } catch (error) {
    throw new UserError(`${subject} cannot be used: ${(error as Error).message}`);
  }
}

function readEndTokens(config: JsonObject, file: string): number[] {
  const tokens = [config.eos_token_id ?? []].flat();
  if (tokens.every(Number.isInteger)) return tokens as number[];
  throw new UserError(`${file}: eos_token_id is ${JSON.stringify(config.eos_token_id)}, not an id or a list of ids`);
}

/** Keys such as `bos_token`, whose value is a string or an object that holds one. */
function readSpecialTokens(tokenizerConfig: JsonObject): Record<string, string> {
  const spellings = Object.entries(tokenizerConfig)
    .filter(([key]) => key.endsWith("_token"))
    .map(([key, value]) => [key, (value as JsonObject | null)?.content ?? value]);
  return Object.fromEntries(spellings.filter(([, spelling]) => typeof spelling === "string"));
}

async function readTemplate(pathOrSource: string): Promise<string> {
  if (/\{[{%]/.test(pathOrSource) && !existsSync(pathOrSource)) return pathOrSource;
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(await readFile(pathOrSource));
  } catch (error) {
    throw new UserError(`Cannot read the chat template ${pathOrSource} as UTF-8 text: ${(error as Error).message}`);
  }
}

function embeddedTemplate(entry: unknown): string | undefined {
  const source = Array.isArray(entry) ? entry.find((named) => named?.name === "default")?.template : entry;
  return typeof source === "string" ? source : undefined;
}
