import { describe } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { defineDeltaCases } from "./ops/delta.js";
import { caseDefiner, Target } from "./ops/targets.js";

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("the recurrent form, at any length", () => {
  defineDeltaCases(caseDefiner([new Target("deterministic", { kind: "cuda", deterministic: true })]), true);
});
