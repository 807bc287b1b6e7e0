import { expect, test } from "vitest";
import { Config } from "../../src/checkpoint/config.js";
import { readRope } from "../../src/layers/rope.js";

test.each([
  ["DeepSeek-V3", 1, 0.135234],
  // biome-ignore lint/suspicious/noApproximativeNumericConstant: its config has exactly this
  ["DeepSeek-V2-Lite", 0.707, 0.114721],
  ["a config that turns the weights off", 0, 192 ** -0.5],
])("YaRN gives %s its softmax scale", (_, mscale, scale) => {
  const rope_scaling = {
    type: "yarn",
    factor: 40,
    original_max_position_embeddings: 4096,
    mscale,
    mscale_all_dim: mscale,
  };
  expect(readRope(new Config({ rope_scaling }), 64, 4096).scoreGain / Math.sqrt(192)).toBeCloseTo(scale, 6);
});
