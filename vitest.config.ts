import { configDefaults, defineConfig } from "vitest/config";

const gpuTests = "test/**/*.gpu.test.ts";
const realTests = "test/**/*.real.test.ts";
const soakTests = "test/**/*.soak.test.ts";
const browserTests = "test/**/*.browser.test.ts";
const deployTests = "test/**/*.deploy.test.ts";

/** Time limits only catch hangs, so they leave room for a loaded machine. */
function project(name: string, include: string, minutes: number, exclude: string[] = []) {
  const limit = minutes * 60_000;
  return {
    test: {
      name,
      include: [include],
      exclude: [...configDefaults.exclude, ...exclude],
      testTimeout: limit,
      hookTimeout: limit,
    },
  };
}

export default defineConfig({
  test: {
    // Many tests wait on a server or a deadline, so even two cores are better used by two files at a time.
    maxWorkers: "100%",
    projects: [
      project("unit", "test/**/*.test.ts", 2, [gpuTests, realTests, soakTests, browserTests, deployTests]),
      project("gpu", gpuTests, 10),
      project("real", realTests, 15),
      project("soak", soakTests, 30),
      project("browser", browserTests, 3),
      project("deploy", deployTests, 20),
    ],
  },
});
