import { testRowParallelBias } from "./row-parallel-bias.js";

testRowParallelBias("cpu");
