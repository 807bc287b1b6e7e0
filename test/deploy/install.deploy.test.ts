import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { writeTestCheckpoint } from "../support/checkpoints.js";
import { expectWholePage } from "../support/page.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { startServer } from "../support/server.js";
import { run } from "./support.js";

const scratch = scratchFolders()();
const model = join(scratch, "model");
// Shared by the installs, so only the first compiles the addon. Its paths within `scratch` repeat, for ccache.
const env = { XDG_CACHE_HOME: join(scratch, "cache"), CCACHE_BASEDIR: scratch };
const sources = { tarball: "", "git URL": `git+${pathToFileURL(process.cwd())}` };

beforeAll(async () => {
  mkdirSync(model);
  await writeTestCheckpoint(model, { architecture: "llama", format: "block" });
  sources.tarball = join(scratch, (await run("npm", ["pack", "--silent", "--pack-destination", scratch])).trim());
});

test.each([
  ["tarball", "--ignore-scripts=true"],
  ["tarball", "--ignore-scripts=false"],
  ["git URL", "--ignore-scripts=true"],
  ["git URL", "--ignore-scripts=false"],
])("installed from a %s with %s, octavo serves", async (source, scripts) => {
  const project = join(scratch, `${source} ${scripts}`.replace("=", " "));
  mkdirSync(project);
  writeFileSync(join(project, "package.json"), "{}");
  await run("npm", ["install", "--prefer-offline", scripts, sources[source]], { cwd: project });
  expect(existsSync(join(project, "node_modules/octavo/build"))).toBe(false);

  const command = [join(project, "node_modules/.bin/octavo")];
  const server = await startServer([model, "--device=cpu", "--tensor-parallel-size=2"], { command, env });
  onTestFinished(server.stop);
  const reply = await server.post("/v1/completions", { prompt: "abc", max_tokens: 5, ignore_eos: true });
  expect((await reply.json()).usage.completion_tokens).toBe(5);
  await expectWholePage(server.url);
});
