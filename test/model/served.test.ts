import { testServedModels } from "./served.js";

testServedModels("cpu", 2, [
  { architecture: "gpt_bigcode", format: "static" },
  { architecture: "llama", format: "bf16", quantize: true },
]);
