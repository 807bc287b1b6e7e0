import { describe } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { testServedModels } from "../model/served.js";

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("low-bit formats on CUDA", () => {
  const formats = ["vector", "block64", "ue8m0", "fbgemm", "sparseStatic", "sparseDense", "nvfp4", "mxfp4"] as const;
  describe.concurrent("one rank", () =>
    testServedModels("cuda", 1, [
      ...formats.map((format) => ({ architecture: "llama" as const, format })),
      { architecture: "llama", format: "block", flags: ["--block-activation-scales", "vector"] },
    ]));

  // The second rank starts inside a vector, and its MLP inside an FP4 group.
  const config = { hidden_size: 192, num_attention_heads: 3, num_key_value_heads: 1, intermediate_size: 16 };
  describe("two ranks", () =>
    testServedModels(
      "cuda",
      2,
      (["group", "group32", "sparse", "compressedNvfp4"] as const).map((format) => ({
        architecture: "llama",
        format,
        config,
      })),
    ));
});
