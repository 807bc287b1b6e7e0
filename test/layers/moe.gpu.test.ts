import { describe } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { testMoeInvariance, testMoeLayers } from "./moe.js";
import { testRaggedBlocks } from "./ragged-blocks.js";

describe.skipIf(loadAddon().probeCuda().cards.length === 0).each([undefined, "generic"])(
  "CUDA kernels: %s",
  (kernels) => {
    // Rounding both products' inputs to FP8 costs about 5%.
    testMoeLayers(
      { kind: "cuda", kernels },
      "bf16",
      { 1: 0.015, 6: 0.015, 12: kernels ? 0.015 : 0.09 },
      kernels ? Infinity : 12,
    );
    testMoeInvariance({ kind: "cuda", kernels, deterministic: true });
    testRaggedBlocks({ kind: "cuda", kernels }, [1, 8, 12, 50, 300]);
  },
);
