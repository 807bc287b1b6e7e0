import { pino } from "pino";
import { expect, test } from "vitest";
import { resolveModelFolder } from "../../src/checkpoint/hub/resolve.js";
import type { ChatMessage, Conversation } from "../../src/text/conversation.js";
import { loadTextModel } from "../../src/text/text-model.js";

/** The ids are those of transformers' apply_chat_template. */
const CASES: [Conversation["ending"], ChatMessage[], number[]][] = [
  [
    "new-turn",
    [{ role: "user", content: "Hello there! 🦩 鱻 é  <think>a</think>\n" }],
    [
      1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712, 8182, 2, 198,
      1, 4093, 198, 19556, 665, 17, 15107, 116, 119, 30866, 126, 136, 26411, 216, 2067, 17400, 46, 81, 9617, 17400, 46,
      198, 2, 198, 1, 520, 9531, 198,
    ],
  ],
  [
    "new-turn",
    [
      { role: "system", content: "Be brief." },
      { role: "user", content: " What is 2+2?" },
      { role: "assistant", content: "4" },
      { role: "user", content: "And a < b | c?" },
    ],
    [
      1, 9690, 198, 6077, 5453, 30, 2, 198, 1, 4093, 198, 1812, 314, 216, 34, 27, 34, 47, 2, 198, 1, 520, 9531, 198, 36,
      2, 198, 1, 4093, 198, 3528, 253, 2067, 278, 2504, 265, 47, 2, 198, 1, 520, 9531, 198,
    ],
  ],
  [
    "continue",
    [
      { role: "user", content: "Hi" },
      { role: "assistant", content: "The answer is " },
    ],
    [
      1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712, 8182, 2, 198,
      1, 4093, 198, 26843, 2, 198, 1, 520, 9531, 198, 504, 2988, 314, 216,
    ],
  ],
];

test("SmolLM2's chats encode as in transformers", async () => {
  const options = { weights: false, logger: pino({ enabled: false }) };
  const folder = await resolveModelFolder("HuggingFaceTB/SmolLM2-135M-Instruct", options);
  const { tokenizer, chatTemplate } = await loadTextModel({ folder, config: {} });
  for (const [ending, messages, ids] of CASES) {
    const text = (await chatTemplate?.render({ messages, ending, variables: {} })) ?? "";
    expect(await tokenizer?.encode(text, { addSpecialTokens: false, limit: 999 })).toEqual(Int32Array.from(ids));
  }
});
