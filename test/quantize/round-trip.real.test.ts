/** Needs `pip install llmcompressor` in the Python that PYTHON names, or in python3. */

import { execFile } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { describe, expect, test } from "vitest";
import { completeGreedily, withServer } from "../model/served.js";
import { largestError, medianError } from "../support/reference-model.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { spawnCli } from "../support/server.js";

const MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const TEXT = fileURLToPath(new URL("../model/trained/text.txt", import.meta.url));
const TOOLS = fileURLToPath(new URL("./python_tools.py", import.meta.url));
const newFolder = scratchFolders();

const python = async (...args: string[]) => (await promisify(execFile)(process.env.PYTHON ?? "python3", args)).stdout;
const installed = await python("-c", "import llmcompressor").then(
  () => true,
  () => false,
);

/** Both sides compute in FP32, but compressed-tensors rounds NVFP4 weights to BF16 as it unpacks them. */
async function compare(folder: string, nvfp4: boolean) {
  const expected = JSON.parse((await python(TOOLS, "score", folder, TEXT)).trimEnd().split("\n").at(-1) ?? "");
  const text = readFileSync(TEXT, "utf8").replaceAll("\r\n", "\n");
  const flags = [folder, "--device", "cpu", "--dtype", "float32"];
  const { logprobs } = await withServer(flags, (server) => completeGreedily(server, text, 0));
  const [median, largest] = [medianError(logprobs, expected), largestError(logprobs, expected)];
  expect(median).toBeLessThan(nvfp4 ? 0.015 : 2e-4);
  expect(largest).toBeLessThan(nvfp4 ? 0.15 : 2e-3);
  return `logprobs differ by ${median.toPrecision(2)} in the median and ${largest.toPrecision(2)} at most`;
}

describe.runIf(installed)("transformers and Octavo agree on a trained model", () => {
  test.for([
    "fp8-tensor",
    "fp8-channel",
    "fp8-block",
    "nvfp4",
    "fp8-channel --sparse 2:4",
    "fp8-tensor --calibration",
    "nvfp4 --calibration",
  ])("that Octavo quantised to %s", async (recipe, { annotate }) => {
    const folder = join(newFolder(), "out");
    const flags = [...recipe.split(" "), ...(recipe.endsWith("--calibration") ? [TEXT] : [])];
    const run = spawnCli(["quantize", MODEL, folder, "--format", ...flags]);
    expect(await run.exited, run.log()).toBe(0);
    await annotate(await compare(folder, recipe.includes("nvfp4")));
  });

  test.for(["FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16", "FP8_DYNAMIC,2:4"])(
    "that llm-compressor quantised to %s",
    async (recipe, { annotate }) => {
      const folder = newFolder();
      await python(TOOLS, "make", MODEL, folder, recipe);
      await annotate(await compare(folder, recipe.includes("NVFP4")));
    },
  );
});
