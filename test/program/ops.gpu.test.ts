import { describe } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { defineOpTests } from "./ops/all.js";
import { cudaTargets } from "./ops/targets.js";

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("cuda", () => defineOpTests(cudaTargets()));
