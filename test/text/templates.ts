/** Small chat templates with the habits of real ones, over the byte-level test tokenizer. */

import type { TextModelOptions } from "../../src/text/text-model.js";
import { tokenizerFiles } from "../support/checkpoint-tokenizer.js";
import { addedToken, loadFiles } from "./folders.js";

const TOOL_TURN = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}";
const CALLS =
  '{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", ' +
  '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}';

/** `check` runs for each message `m`, and `opening` ends the prompt. */
export function toolTemplate({ check = "", opening = "" } = {}) {
  return (
    `${TOOL_TURN}{% for m in messages %}${check}<|im_start|>{{ m.role }}:` +
    `{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}${CALLS}<|im_end|>` +
    `{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:${opening}{% endif %}`
  );
}

export const refuseIf = (condition: string) => `{% if ${condition} %}{{ raise_exception("No") }}{% endif %}`;

const TAGS = ["<tool_call>", "</tool_call>", "</tool_response>", "<think>", "</think>"];
const SPECIALS = ["<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|tool_call|>", "<｜tool▁sep｜>"];
export const MARKED_VOCABULARY_SIZE = 259 + TAGS.length + SPECIALS.length;

/** The tokenizer gains the families' markers: tags as ordinary tokens, and the others as special ones. */
export function markedTokenizer() {
  const definition = tokenizerFiles()["tokenizer.json"];
  const markers = [...TAGS, ...SPECIALS].map((text) =>
    addedToken(markerId(text), text, { special: SPECIALS.includes(text) }),
  );
  return { ...definition, added_tokens: [...definition.added_tokens, ...markers] };
}

export const markerId = (text: string) => 259 + [...TAGS, ...SPECIALS].indexOf(text);

export const loadWithMarkers = (options: Partial<TextModelOptions>) =>
  loadFiles({ "tokenizer.json": markedTokenizer() }, options);
