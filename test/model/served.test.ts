import { testServedFixtures, testServedModels } from "./served.js";

testServedModels("cpu", 2, [
  { architecture: "gpt_bigcode", format: "static" },
  { architecture: "llama", format: "bf16", quantize: true },
]);

testServedFixtures("cpu", 2, [["kimi_linear", "block", "--max-num-batched-tokens", "7"]]);
