import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { writeFixture } from "../support/fixtures.js";
import { modelRanks } from "../support/model-ranks.js";
import { largestError } from "../support/reference-model.js";
import { scratchFolders } from "../support/scratch-folders.js";
import type { TestTensor } from "../support/stored-tensors.js";
import { quantize } from "./support.js";

const newFolder = scratchFolders();
const score = modelRanks(1);
const TOKEN_COUNT = 20;

/** As Qwen3.5's 16-bit releases do: all gate and up rows in one tensor, and all down rows in another. */
function stackExperts(tensors: Map<string, TestTensor>) {
  const firsts = [...tensors.keys()].filter((name) => name.endsWith(".experts.0.down_proj.weight"));
  for (const experts of firsts.map((name) => name.replace(".0.down_proj.weight", ""))) {
    const count = [...tensors.keys()].filter((name) => name.startsWith(`${experts}.`)).length / 3;
    for (const [stack, parts] of Object.entries({ gate_up_proj: ["gate", "up"], down_proj: ["down"] })) {
      const names = Array.from({ length: count }, (_, index) =>
        parts.map((part) => `${experts}.${index}.${part}_proj.weight`),
      ).flat();
      const members = names.map((name) => tensors.get(name) as TestTensor);
      const values = new Float32Array(
        Buffer.concat(members.map((member) => new Uint8Array(member.values.buffer))).buffer,
      );
      const [rows, columns] = members[0].shape;
      for (const name of names) tensors.delete(name);
      tensors.set(`${experts}.${stack}`, { dtype: "BF16", shape: [count, parts.length * rows, columns], values });
    }
  }
}

// The fixtures' weights are exact in FP8, so the result must still match transformers.
test.each(["deepseek_v3", "qwen3_next", "qwen3_5_moe", "kimi_linear"])(
  "%s is quantised and calibrated",
  async (family) => {
    const edit = family === "qwen3_5_moe" ? stackExperts : undefined;
    const { folder, tokens, logprobs } = await writeFixture(newFolder(), family, "bf16", edit);
    const text = join(newFolder(), "text.txt");
    writeFileSync(text, "It is a truth universally acknowledged");
    const { source, tensors } = await quantize(folder, newFolder(), ["--format", "fp8-channel", "--calibration", text]);
    const [actual] = await score(source, tokens.slice(0, TOKEN_COUNT), 1);
    expect(largestError(actual, logprobs.slice(0, TOKEN_COUNT - 1))).toBeLessThan(2e-4);

    const typesOf = (pattern: RegExp) => [
      ...new Set([...tensors.values()].flatMap(({ name, dtype }) => (pattern.test(name) ? dtype : []))),
    ];
    expect(typesOf(/(o_proj|out_proj|down_proj|w2)\.weight$/)).toEqual(["F8_E4M3"]);
    expect(typesOf(/(\.gate|_gate|in_proj_[ab]+|\.b_proj|conv1d|embed_tokens)\.weight$/)).toEqual(["BF16"]);
    expect(typesOf(/self_attn\.k_scale$/)).toEqual(["F32"]);
    expect(typesOf(/\.experts\..*input_scale$/)).toEqual([]);
  },
);

test("stacked experts stay as they are if FP4 cannot take the width of either stack", async () => {
  const width = 24;
  const { folder, tokens } = await writeFixture(newFolder(), "qwen3_moe", "bf16", (tensors, config) => {
    Object.assign(config, { moe_intermediate_size: width });
    for (const [name, { dtype, shape, values }] of tensors) {
      if (!name.includes(".experts.")) continue;
      const narrow = shape.with(name.includes("down_proj") ? 1 : 0, width);
      tensors.set(name, { dtype, shape: narrow, values: values.slice(0, narrow[0] * narrow[1]) });
    }
    stackExperts(tensors);
  });
  const { source, tensors } = await quantize(folder, newFolder(), ["--format", "nvfp4"]);
  const experts = [...tensors.values()].filter(({ name }) => name.includes(".experts."));
  expect(new Set(experts.map(({ dtype, shape }) => `${dtype} ${shape.length}`))).toEqual(new Set(["BF16 3"]));
  expect((await score(source, tokens.slice(0, TOKEN_COUNT), 1))[0].every(Number.isFinite)).toBe(true);
});
