import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { type JsonObject, readOptionalJson } from "../checkpoint/json.js";
import { UserError } from "../errors.js";
import {
  GENERATION_FILE,
  type GenerationConfig,
  type GenerationOptions,
  readGenerationConfig,
} from "./generation-config.js";
import {
  detectReasoningFormat,
  REASONING_PARSERS,
  type ReasoningFormat,
  type ReasoningParserName,
} from "./reply/reasoning.js";
import { ChatTemplate } from "./template/chat-template.js";
import { Tokenizer } from "./tokenizer.js";
import { detectToolParser, type ToolParserName, toolFormatNamed } from "./tools/formats.js";
import { Vocabulary } from "./vocabulary.js";

export interface TextModelOptions extends GenerationOptions {
  /** Absent for a catalogue model with dummy weights. */
  folder?: string;
  /** The parsed config.json. */
  config: JsonObject;
  /** A file's path or the template itself, in place of the checkpoint's own. */
  chatTemplate?: string;
  /** In place of those that the template suggests. */
  toolCallParser?: ToolParserName;
  reasoningParser?: ReasoningParserName;
}

/** Everything that a checkpoint says about text. */
export interface TextModel extends Pick<GenerationConfig, "samplingDefaults" | "mostReplyTokens"> {
  /** Without one, only token-id prompts work, and each token reads as its id. */
  tokenizer?: Tokenizer;
  vocabulary: Vocabulary;
  /** Spellings by names such as `bos_token`. */
  specialTokens?: Record<string, string>;
  chatTemplate?: ChatTemplate;
  /** For conversations with tools. A few checkpoints have a second template for them. */
  toolTemplate?: ChatTemplate;
  reasoningFormat?: ReasoningFormat;
  endTokens: readonly number[];
  /** Things that the operator should see in the log. */
  notes: readonly string[];
}

export async function loadTextModel(options: TextModelOptions): Promise<TextModel> {
  const { folder, config } = options;
  const read = async (name: string): Promise<JsonObject | undefined> =>
    folder === undefined ? undefined : readOptionalJson(join(folder, name));
  const { file, notes: generationNotes, ...generation } = await readGenerationConfig(options, folder);
  const endTokens = [
    ...readEndTokens(file, GENERATION_FILE),
    ...readEndTokens(config, "config.json"),
    ...readEndTokens((config.text_config ?? {}) as JsonObject, "config.json"),
  ];
  const definition = await read("tokenizer.json");
  if (folder === undefined || definition === undefined) {
    const vocabulary = new Vocabulary((token) => ({ bytes: Buffer.from(` ${token}`), special: false }), false);
    const notes = [
      ...generationNotes,
      "There is no tokenizer.json: prompts must be token ids, and replies spell out ids",
    ];
    return { vocabulary, endTokens: [...new Set(endTokens)], ...generation, notes };
  }

  const tokenizer = explainFailure("tokenizer.json", () => new Tokenizer(definition));
  const tokenizerConfig = { ...(await read("special_tokens_map.json")), ...(await read("tokenizer_config.json")) };
  const specialTokens = readSpecialTokens(tokenizerConfig);
  const tokenizerEnd = "eos_token" in specialTokens ? tokenizer.tokenNamed(specialTokens.eos_token) : undefined;
  if (tokenizerEnd !== undefined) endTokens.push(tokenizerEnd);

  const sources = await findTemplates(folder, tokenizerConfig.chat_template, options.chatTemplate);
  const templates = compileTemplates(sources, tokenizer, specialTokens, options);
  return {
    tokenizer,
    vocabulary: tokenizer.vocabulary,
    specialTokens,
    endTokens: [...new Set(endTokens)],
    ...generation,
    ...templates,
    notes: [...generationNotes, ...templates.notes],
  };
}

interface TemplateSources {
  chat?: string;
  tools?: string;
}

async function findTemplates(folder: string, embedded: unknown, given: string | undefined): Promise<TemplateSources> {
  if (given !== undefined) return { chat: await readTemplate(given) };
  const ownFile = join(folder, "chat_template.jinja");
  if (existsSync(ownFile)) return { chat: await readTemplate(ownFile) };
  const named = (name: string): string | undefined => {
    const list = Array.isArray(embedded) ? embedded : [{ name: "default", template: embedded }];
    const source = list.find((entry) => entry?.name === name)?.template;
    return typeof source === "string" ? source : undefined;
  };
  return { chat: named("default"), tools: named("tool_use") };
}

function compileTemplates(
  { chat, tools }: TemplateSources,
  tokenizer: Tokenizer,
  specialTokens: Record<string, string>,
  options: TextModelOptions,
): Pick<TextModel, "chatTemplate" | "toolTemplate" | "reasoningFormat" | "notes"> {
  if (chat === undefined) return { notes: ["The model has no chat template: chat requests need --chat-template"] };
  const { toolCallParser: parser = detectToolParser(tools ?? chat), reasoningParser } = options;
  const knows = (marker: string): boolean => chat.includes(marker) || tokenizer.tokenNamed(marker) !== undefined;
  const toolFormat = parser && toolFormatNamed(parser, knows);
  const reasoningFormat = reasoningParser ? REASONING_PARSERS[reasoningParser] : detectReasoningFormat(chat);
  const neutralize = tokenizer.neutralize.bind(tokenizer);
  const compile = (source: string): ChatTemplate =>
    explainFailure(
      options.chatTemplate === undefined
        ? "The model's chat template (--chat-template replaces it)"
        : "--chat-template",
      () => new ChatTemplate(source, { specialTokens, neutralize, toolFormat }),
    );
  const chatTemplate = compile(chat);
  const notes = [
    ...(parser ? [`Tool calls are read with the ${parser} parser`] : []),
    ...(reasoningFormat ? [`Reasoning is read from ${reasoningFormat.start} to ${reasoningFormat.end}`] : []),
  ];
  return { chatTemplate, toolTemplate: tools === undefined ? chatTemplate : compile(tools), reasoningFormat, notes };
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
