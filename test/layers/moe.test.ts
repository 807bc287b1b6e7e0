import { expect, test } from "vitest";
import { Config } from "../../src/checkpoint/config.js";
import { readRouting } from "../../src/layers/routing.js";
import { testMoeInvariance, testMoeLayers } from "./moe.js";
import { testRaggedBlocks } from "./ragged-blocks.js";

testMoeLayers({ kind: "cpu" }, "f32", { 1: 1e-5, 12: 1e-5 });
testMoeInvariance({ kind: "cpu" });
testRaggedBlocks({ kind: "cpu" }, [1, 7]);

test.each([
  [{ experts: 513 }, "experts must be a whole number from 1 to 512"],
  [{ experts: 4 }, "chosen must be a whole number from 1 to 4"],
  [{ chosen: 17 }, "chosen must be a whole number from 1 to 16"],
  [{ groups: 5, kept: 2 }, "groups is 5, which does not divide 32 experts"],
  [{ groups: 4, kept: 5 }, "kept must be a whole number from 1 to 4"],
  [{ groups: 16, kept: 2 }, "chosen must be a whole number from 1 to 4"],
  [{ groups: 32, kept: 8 }, "groups is 32, but a group is ranked by its best two"],
  [{ hidden_act: "gelu" }, 'hidden_act is "gelu", which is not supported'],
])("a routing with %j is refused", (changes, message) => {
  const config = new Config({ experts: 32, chosen: 6, ...changes });
  const keys = { experts: "experts", chosen: "chosen", groups: "groups", keptGroups: "kept" };
  const rule = { scores: "sigmoid", normalize: true, scale: 1, rankBy: "bestTwo" } as const;
  expect(() => readRouting(config, keys, rule)).toThrow(message);
});
