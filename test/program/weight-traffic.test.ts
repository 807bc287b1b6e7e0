import { expect, test } from "vitest";
import { loadModel } from "../../src/model/load.js";
import { weightBytesRead } from "../../src/program/weight-traffic.js";
import { ListingDevice, testPlan } from "../support/listing-device.js";

test("a step reads only the experts that its tokens are likely to hit", async () => {
  const attention = { hidden_size: 128, num_attention_heads: 1, num_hidden_layers: 1, vocab_size: 16 };
  const experts = { num_experts: 16, num_experts_per_tok: 4, moe_intermediate_size: 64 };
  const plan = testPlan({ config: { model_type: "qwen3_moe", ...attention, ...experts }, dummy: true });
  const { weightTraffic } = await loadModel(new ListingDevice(), plan, { rank: 0, size: 1 }, () => {});
  const rowBytes = 128 * 2;
  const [attentionRows, routerRows, headRows, expertRows] = [4 * 128, 16, 16, 3 * 64];
  const expertsRead = (tokens: number) =>
    (weightBytesRead(weightTraffic, tokens) / rowBytes - attentionRows - routerRows - headRows) / expertRows;
  expect([1, 2, 1000].map(expertsRead)).toEqual([4, 4 + 3, 16]);
});
