#!/usr/bin/env node
import { execFileSync } from "node:child_process";
import { existsSync, renameSync } from "node:fs";
import { fileURLToPath } from "node:url";

const root = fileURLToPath(new URL("..", import.meta.url));

// An install from git has no dist/ if npm skipped the `prepare` script.
if (!existsSync(`${root}dist`)) {
  const compiler = fileURLToPath(new URL("bin/tsc", import.meta.resolve("typescript/package.json")));
  const unfinished = `${root}dist.${process.pid}`;
  try {
    execFileSync(process.execPath, [compiler, "--project", root, "--noCheck", "--types", "", "--outDir", unfinished]);
    renameSync(unfinished, `${root}dist`);
  } catch (error) {
    if (!existsSync(`${root}dist`)) {
      console.error(`Octavo could not compile itself. Run it once as a user who can write to ${root}`);
      console.error(String(error.stdout ?? error.message).split("\n")[0]);
      process.exit(1);
    }
  }
}

await import("../dist/cli/main.js");
