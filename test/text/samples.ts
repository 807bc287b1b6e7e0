/** Replies as each family writes them, and the calls that they mean. */

import type { Tool } from "../../src/text/conversation.js";
import type { ToolParserName } from "../../src/text/tools/formats.js";

export const WEATHER: Tool = {
  type: "function",
  function: {
    name: "weather",
    description: "The weather in a city",
    parameters: { type: "object", properties: { city: { type: "string" }, days: { type: "integer" } } },
  },
};
export const NOW: Tool = { type: "function", function: { name: "now" } };

/** The city holds what could be taken for the end of a string, an object or a call. */
const CITY = 'Zü"ri}ch\\ 🦩 </tool_call> ]';
const ARGUMENTS = `{"city": ${JSON.stringify(CITY)}, "days": 2}`;
export const SAMPLE_CALLS = [
  { name: "weather", arguments: { city: CITY, days: 2 } },
  { name: "now", arguments: {} },
];

const LIST = `[{"arguments": ${ARGUMENTS}, "name": "weather", "id": "a1b2c3d4e"}, {"name": "now", "arguments": {}}]`;
const deepSeek = (...calls: string[]) =>
  `<｜tool▁calls▁begin｜>${calls.map((call) => `<｜tool▁call▁begin｜>${call}<｜tool▁call▁end｜>`).join("\n")}<｜tool▁calls▁end｜>`;

export const SAMPLES: [ToolParserName, string][] = [
  [
    "hermes",
    `<tool_call>\n{"name": "weather", "arguments": ${ARGUMENTS}}\n</tool_call>\n` +
      '<tool_call>{"name":"now","arguments":{}}</tool_call>',
  ],
  [
    "qwen3_coder",
    `<tool_call>\n<function=weather>\n<parameter=city>\n${CITY}\n</parameter>\n<parameter=days>\n2\n</parameter>\n` +
      "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
  ],
  ["llama3_json", `<|python_tag|>{"name": "weather", "parameters": ${ARGUMENTS}}; {"type": "function", "name": "now"}`],
  ["mistral", `[TOOL_CALLS] ${LIST}`],
  ["mistral", `[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]${ARGUMENTS}[TOOL_CALLS]now[ARGS]{}`],
  ["deepseek_v31", deepSeek(`weather<｜tool▁sep｜>${ARGUMENTS}`, "now<｜tool▁sep｜>{}")],
  [
    "deepseek_v3",
    deepSeek(
      `function<｜tool▁sep｜>weather\n\`\`\`json\n${ARGUMENTS}\n\`\`\``,
      "function<｜tool▁sep｜>now\n```json\n{}\n```",
    ),
  ],
  ["granite", `<|tool_call|>${LIST}`],
  ["granite", `<tool_call>${LIST}`],
];
