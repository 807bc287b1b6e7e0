import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { UserError } from "../../src/errors.js";
import type { ChatMessage, Conversation } from "../../src/text/conversation.js";
import { loadTextModel, type TextModel } from "../../src/text/text-model.js";
import { tokenizerFiles } from "../support/checkpoint-tokenizer.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { END_OF_TEXT, loadFiles, TURN_END } from "./folders.js";

const HELLO: ChatMessage[] = [{ role: "user", content: "hi" }];
const render = (model: TextModel, messages = HELLO, ending: Conversation["ending"] = "new-turn") =>
  model.chatTemplate?.render({ messages, ending, variables: {} });

const scratchFolder = scratchFolders();

test("end tokens are the union of all three files", async () => {
  const config = { eos_token_id: END_OF_TEXT, text_config: { eos_token_id: 9 } };
  const model = await loadFiles({ "generation_config.json": { eos_token_id: [7, END_OF_TEXT] } }, { config });
  expect(model.endTokens).toEqual([7, END_OF_TEXT, 9, TURN_END]);
});

test("generation_config.json overrides the neutral defaults", async () => {
  const model = await loadFiles({
    "generation_config.json": '\ufeff{"temperature": 0.6,\r\n"top_k": 20, "top_p": null}',
  });
  expect(model.samplingDefaults).toEqual({ temperature: 0.6, top_k: 20, top_p: 1, min_p: 0, repetition_penalty: 1 });
});

test("the operator can drop, replace or override the model's defaults, but its end tokens stay", async () => {
  const files = { "generation_config.json": { temperature: 0.6, top_k: 20, max_new_tokens: 9, eos_token_id: 7 } };
  const dropped = await loadFiles(files, { generationConfig: "vllm", overrideGenerationConfig: { top_k: 3, typo: 1 } });
  expect(dropped).toMatchObject({ samplingDefaults: { temperature: 1, top_k: 3 }, mostReplyTokens: Infinity });
  expect(dropped.endTokens).toContain(7);
  expect(dropped.notes).toContain("typo in --override-generation-config has no effect");
  expect((await loadFiles(files)).mostReplyTokens).toBe(Infinity);

  const generationConfig = scratchFolder();
  writeFileSync(join(generationConfig, "generation_config.json"), '{"top_p": 0.5, "max_new_tokens": 4}');
  const replaced = await loadFiles(files, { generationConfig });
  expect(replaced).toMatchObject({ samplingDefaults: { temperature: 1, top_p: 0.5 }, mostReplyTokens: 4 });
  const bad = loadFiles(files, { overrideGenerationConfig: { top_p: 7 } });
  await expect(bad).rejects.toThrow("--override-generation-config: top_p is 7");
});

test("without a tokenizer every token still has text", async () => {
  const model = await loadTextModel({ config: { eos_token_id: 2 } });
  expect([model.tokenizer, model.endTokens, model.vocabulary.piece(1234).text]).toEqual([undefined, [2], " 1234"]);
});

test.each([
  [{ "generation_config.json": { top_p: 7 } }, /generation_config.json: top_p is 7/],
  [{ "generation_config.json": { top_k: 2.5 } }, /top_k is 2.5/],
  [{ "generation_config.json": { eos_token_id: "2" } }, /eos_token_id/],
  [{ "tokenizer.json": { ...tokenizerFiles()["tokenizer.json"], model: 3 } }, /tokenizer.json cannot be used/],
  [{ "tokenizer.json": { ...tokenizerFiles()["tokenizer.json"], decoder: { type: "Fuse" } } }, /decoder \(Fuse\)/],
  [{ "tokenizer_config.json": "{" }, /tokenizer_config.json/],
  [{ "chat_template.jinja": "" }, /chat template.*is empty/],
  [{ "chat_template.jinja": "{% if %}" }, /chat template/],
  [{ "chat_template.jinja": Buffer.from("{{ 'é' }}", "latin1") }, /chat_template.jinja as UTF-8/],
])("a bad file stops the start and is named (%#)", async (files, message) => {
  const error = await loadFiles(files).catch((thrown) => thrown);
  expect(error).toBeInstanceOf(UserError);
  expect(error.message).toMatch(message);
});

describe("the chat template", () => {
  const named = [
    { name: "tool_use", template: "tools" },
    { name: "default", template: "{{ bos_token }}listed{{ eos_token }}" },
  ];
  const files = {
    "tokenizer_config.json": { bos_token: { content: "<s>" }, chat_template: named },
    "special_tokens_map.json": { bos_token: "old", eos_token: "</s>" },
  };

  test("comes from the flag, then the file, then tokenizer_config.json", async () => {
    const withFile = { ...files, "chat_template.jinja": "file" };
    expect(await render(await loadFiles(files))).toBe("<s>listed</s>");
    expect(await render(await loadFiles(withFile))).toBe("file");
    expect(await render(await loadFiles(withFile, { chatTemplate: "{{ messages[0].content }}!" }))).toBe("hi!");
  });

  test("is not taken to be a mistyped path", async () => {
    await expect(loadFiles({}, { chatTemplate: "./chatml.jinj" })).rejects.toThrow(/Cannot read.*chatml.jinj/);
  });

  test("reads the same when saved on Windows", async () => {
    const source = "\ufeff{% for m in messages %}\r\n{{ m.role }}:\r\n{% endfor %}\r\nend\r\n";
    expect(await render(await loadFiles({ "chat_template.jinja": source }))).toBe("user:\nend");
  });

  test("gets the developer role only if it knows it", async () => {
    const messages: ChatMessage[] = [{ role: "developer", content: "" }];
    const plain = "{{ messages[0].role }}";
    expect(await render(await loadFiles({}, { chatTemplate: plain }), messages)).toBe("system");
    const knowing = `{% if messages[0].role == 'developer' %}${plain}{% endif %}`;
    expect(await render(await loadFiles({}, { chatTemplate: knowing }), messages)).toBe("developer");
  });

  test.each([
    ["[{{ messages[0].content }}]", "[It is "],
    ["[{{ messages[0].content | trim }}]", "[It is"],
  ])("%s leaves a continued message open", async (chatTemplate, expected) => {
    const model = await loadFiles({}, { chatTemplate });
    expect(await render(model, [{ role: "assistant", content: "It is " }], "continue")).toBe(expected);
  });
});
