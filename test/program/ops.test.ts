import { defineOpTests } from "./ops/all.js";
import { cpuTargets } from "./ops/targets.js";

defineOpTests(cpuTargets());
