import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { buildAddon } from "../../src/program/build-addon.js";
import { scratchFolders } from "../support/scratch-folders.js";

const newFolder = scratchFolders();

test.each([
  ["CMake", "PATH"],
  ["a C++ compiler", "CXX"],
])("a machine without %s is told what to install", async (tool, variable) => {
  const folder = newFolder();
  vi.stubEnv(variable, join(folder, "missing"));
  onTestFinished(() => {
    vi.unstubAllEnvs();
  });
  const error = await buildAddon(folder, () => {}).catch((thrown) => thrown);
  expect(error).toMatchObject({ name: "UserError", message: expect.stringContaining(`needs ${tool}`) });
  expect(error.message).toContain("apt-get install cmake g++ make");
});
