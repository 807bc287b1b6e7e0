/** How each family of models spells a tool call. */

import type { Tool } from "../conversation.js";
import type { Steps } from "../pacing.js";
import type { Scanner } from "../reply/scanner.js";
import { DEEPSEEK_MARKERS, readCallList, readDeepSeek, readHermes, readLlama, readMistral } from "./json-calls.js";
import { readXmlCall } from "./xml-calls.js";

/** Takes the calls that a reader finds. Once opened, a call stands, and must be closed. */
export interface CallSink {
  readonly enforced: boolean;
  toolNamed(name: string): Tool | undefined;
  open(name: string): void;
  /** The next piece of the arguments' JSON. */
  write(text: string): void;
  close(): void;
}

export interface ToolFormat {
  /** What starts a call, or a list of them. The first is the one that `layout` writes. */
  openers: readonly string[];
  /** A reply may also start with a call that has no opener. */
  unmarked?: boolean;
  /** Spellings that are tokens of their own in the family's tokenizers. */
  markers: readonly string[];
  /** Reads on from an opener. False if what it read after the last call was not call syntax. */
  read(scanner: Scanner, sink: CallSink, opener: string): Steps<boolean>;
  /** For writing calls. With no `between`, the family makes one at a time. */
  layout: { open: string; before(name: string): string; after: string; between?: string; close: string };
  xmlArguments?: boolean;
  /** The template refuses any id but SHORT_ID_LENGTH letters and digits. */
  shortIds?: boolean;
}

export const SHORT_ID_LENGTH = 9;

const TAGS = ["<tool_call>", "</tool_call>"];
const named = (name: string, key = "arguments"): string => `{"name": "${name}", "${key}": `;
const listAfter = (marker: string): ToolFormat["layout"] => ({
  open: `${marker}[`,
  before: named,
  after: "}",
  between: ", ",
  close: "]",
});

export const HERMES: ToolFormat = {
  openers: ["<tool_call>"],
  markers: TAGS,
  read: readHermes,
  layout: {
    open: "",
    before: (name) => `<tool_call>\n${named(name)}`,
    after: "}\n</tool_call>",
    between: "\n",
    close: "",
  },
};

const QWEN_XML: ToolFormat = {
  // Qwen3-Coder often leaves out the outer tag.
  openers: ["<tool_call>", "<function="],
  markers: TAGS,
  read: readXmlCall,
  layout: {
    ...HERMES.layout,
    before: (name) => `<tool_call>\n<function=${name}>\n`,
    after: "\n</function>\n</tool_call>",
  },
  xmlArguments: true,
};

const LLAMA: ToolFormat = {
  openers: ["<|python_tag|>"],
  unmarked: true,
  markers: ["<|python_tag|>"],
  read: readLlama,
  layout: { open: "", before: (name) => named(name, "parameters"), after: "}", close: "" },
};

const MISTRAL_LIST: ToolFormat = {
  openers: ["[TOOL_CALLS]"],
  markers: ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
  read: readMistral,
  layout: listAfter("[TOOL_CALLS]"),
  shortIds: true,
};

const MISTRAL_ARGS: ToolFormat = {
  ...MISTRAL_LIST,
  layout: { open: "", before: (name) => `[TOOL_CALLS]${name}[ARGS]`, after: "", between: "", close: "" },
};

const { callsBegin, callBegin, separator, callEnd, callsEnd } = DEEPSEEK_MARKERS;

const DEEPSEEK_V31: ToolFormat = {
  openers: [callsBegin],
  markers: Object.values(DEEPSEEK_MARKERS),
  read: readDeepSeek,
  layout: {
    open: callsBegin,
    before: (name) => callBegin + name + separator,
    after: callEnd,
    between: "",
    close: callsEnd,
  },
};

const DEEPSEEK_V3: ToolFormat = {
  ...DEEPSEEK_V31,
  layout: {
    ...DEEPSEEK_V31.layout,
    before: (name) => `${callBegin}function${separator}${name}\n\`\`\`json\n`,
    after: `\n\`\`\`${callEnd}`,
    between: "\n",
  },
};

const GRANITE: ToolFormat = {
  openers: ["<|tool_call|>", "<tool_call>"],
  markers: ["<|tool_call|>", "<tool_call>"],
  read: readCallList,
  layout: listAfter("<|tool_call|>"),
};

/** By vLLM's names. */
const PARSERS = {
  hermes: HERMES,
  granite4: HERMES,
  qwen3_coder: QWEN_XML,
  qwen3_xml: QWEN_XML,
  llama3_json: LLAMA,
  llama4_json: LLAMA,
  mistral: MISTRAL_LIST,
  deepseek_v3: DEEPSEEK_V3,
  deepseek_v31: DEEPSEEK_V31,
  granite: GRANITE,
};

export type ToolParserName = keyof typeof PARSERS;
export const TOOL_PARSER_NAMES = Object.keys(PARSERS) as ToolParserName[];

/** The first whose patterns all appear in a template is its parser. */
const SIGNS: [ToolParserName, ...RegExp[]][] = [
  ["qwen3_coder", /<tool_call>/, /<function=/, /<parameter=/],
  ["hermes", /<tool_call>/, /"arguments\\?": /],
  ["mistral", /\[TOOL_CALLS\]/],
  ["deepseek_v3", /<｜tool▁sep｜>/, /```json/],
  ["deepseek_v31", /<｜tool▁sep｜>/],
  ["granite", /<\|start_of_role\|>/, /<\|tool_call\|>/],
  ["llama3_json", /ipython/, /"parameters\\?": /],
];

export function detectToolParser(template: string): ToolParserName | undefined {
  return SIGNS.find(([, ...patterns]) => patterns.every((pattern) => pattern.test(template)))?.[0];
}

/** Mistral changed its spelling in the tokenizer that brought an [ARGS] token. */
export function toolFormatNamed(name: ToolParserName, modelKnows: (marker: string) => boolean): ToolFormat {
  return name === "mistral" && modelKnows("[ARGS]") ? MISTRAL_ARGS : PARSERS[name];
}
