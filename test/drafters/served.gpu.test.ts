import { describe } from "vitest";
import { loadAddon } from "../../src/program/addon.js";
import { testServedDrafters } from "./served.js";

describe.skipIf(loadAddon().probeCuda().cards.length === 0)("on CUDA", () => {
  const flags = ["--device", "cuda", "--deterministic"];
  describe("one rank", () => testServedDrafters(flags));
  describe("two ranks", () => testServedDrafters([...flags, "--device-ids", "0,0"]));
});
