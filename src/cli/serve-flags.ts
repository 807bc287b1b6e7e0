import { existsSync } from "node:fs";
import { Command, InvalidArgumentError, Option } from "commander";
import { type JsonObject, tryJson } from "../checkpoint/json.js";
import { DEFAULT_MAX_QUEUED_REQUESTS } from "../http/limits.js";
import { MAX_TOP_LOGPROBS } from "../program/step-layout.js";
import { METHOD_NAMES } from "../quant/method-names.js";
import { REASONING_PARSERS, type ReasoningParserName } from "../text/reply/reasoning.js";
import { TOOL_PARSER_NAMES, type ToolParserName } from "../text/tools/formats.js";
import { addEngineFlags, type EngineFlags, settleEngineFlags } from "./engine-flags.js";
import { choice, integerFrom, listOf, mergedJson, numberWhere } from "./values.js";
import { IGNORED_FLAGS } from "./vllm-words.js";

const DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";

export interface ServeFlags extends EngineFlags {
  model: string;
  revision?: string;
  downloadDir?: string;
  loadFormat: "auto" | "safetensors" | "dummy";
  hfOverrides?: JsonObject;
  chatTemplate?: string;
  defaultChatTemplateKwargs?: JsonObject;
  generationConfig: string;
  overrideGenerationConfig?: JsonObject;
  toolCallParser?: ToolParserName;
  reasoningParser?: ReasoningParserName;

  host: string;
  port: number;
  servedModelName?: string[];
  apiKey?: string[];
  allowedOrigins?: string[];
  sslKeyfile?: string;
  sslCertfile?: string;
  maxNumQueuedReqs: number;
  maxLogprobs: number;
  shutdownTimeout: number;

  /** The flags of vLLM's that were given and have no effect. */
  ignored: string[];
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

/** For a path that is read only once the model is found. */
function existingFile(path: string): string {
  if (!existsSync(path)) throw new InvalidArgumentError("There is no such file.");
  return path;
}

function addModelFlags(command: Command): void {
  command
    .optionsGroup("Model:")
    .option("--model <model>", "the same as the argument")
    .option("--revision <name>", "a branch, tag or commit on the hub")
    .option("--download-dir <folder>", "where to keep downloads (default: the Hugging Face cache)")
    .addOption(choice("--load-format <format>", "dummy makes random weights", ["auto", "safetensors", "dummy"]))
    .option("--hf-overrides <json>", "replace keys of config.json", mergedJson)
    .addOption(
      new Option("-q, --quantization <format>", "fp8 quantises a 16-bit checkpoint while loading").choices(
        METHOD_NAMES,
      ),
    )
    .addOption(
      choice("--block-activation-scales <span>", "what shares a scale in the input of block FP8", ["token", "vector"]),
    )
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
    .option(
      "--generation-config <source>",
      "sampling defaults: auto takes the model's, vllm none, or name a folder",
      (source) => (["auto", "vllm"].includes(source) ? source : existingFile(source)),
      "auto",
    )
    .option("--override-generation-config <json>", 'defaults over those, such as {"temperature":0.6}', mergedJson)
    .addOption(new Option("--tool-call-parser <name>", "(default: from the chat template)").choices(TOOL_PARSER_NAMES))
    .addOption(
      new Option("--reasoning-parser <name>", "(default: from the chat template)").choices(
        Object.keys(REASONING_PARSERS),
      ),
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
    .option("--ssl-keyfile <file>", "serve HTTPS with this key")
    .option("--ssl-certfile <file>", "and this certificate")
    .option(
      "--max-num-queued-reqs <count>",
      "sequences that may wait; more get a 503",
      integerFrom(0),
      DEFAULT_MAX_QUEUED_REQUESTS,
    )
    .option(
      "--max-logprobs <count>",
      "the most alternatives that a request may ask for",
      (text) => (text === "-1" ? MAX_TOP_LOGPROBS : integerFrom(0, MAX_TOP_LOGPROBS)(text)),
      MAX_TOP_LOGPROBS,
    )
    .option(
      "--shutdown-timeout <seconds>",
      "how long open requests get after SIGTERM",
      numberWhere(Number.isFinite, "seconds"),
      30,
    );
}

/** `inspect` takes these too, so that it can stand in for `serve` in any command line. */
export function modelCommand<Flags extends ServeFlags>(name: string, run: (flags: Flags) => Promise<void>): Command {
  const command: Command = new Command(name)
    .argument("[model]", `a folder, hub id or catalogue name (default: ${DEFAULT_MODEL} in FP8)`)
    .showHelpAfterError(`\`octavo ${name} --help\` lists the flags.`);
  for (const addFlags of [addModelFlags, addEngineFlags, addServerFlags]) addFlags(command);
  const ignored: string[] = [];
  for (const option of IGNORED_FLAGS.map((flags) => new Option(flags).hideHelp())) {
    command.addOption(option).on(`option:${option.name()}`, () => ignored.push(`--${option.name()}`));
  }

  return command.action((argument: string | undefined, given: Partial<Flags>) => {
    if (argument !== undefined && given.model !== undefined && argument !== given.model) {
      command.error(`error: both ${argument} and --model ${given.model} name a model. Drop one.`);
    }
    if (!given.sslKeyfile !== !given.sslCertfile) command.error("error: give both --ssl-keyfile and --ssl-certfile.");
    const model = argument ?? given.model;
    // A secret that was made from a file ends in a newline, which no header can carry.
    const environmentKey = process.env.VLLM_API_KEY;
    return run({
      ...(given as Flags),
      ...settleEngineFlags(command, given as Flags),
      model: model ?? DEFAULT_MODEL,
      quantization: model === undefined ? "fp8" : given.quantization,
      apiKey: given.apiKey ?? (environmentKey ? [environmentKey.trim()] : undefined),
      ignored,
    });
  });
}

export function serveCommand(serve: (flags: ServeFlags) => Promise<void>): Command {
  return modelCommand("serve", serve).description("serve a model through an OpenAI-style API");
}
