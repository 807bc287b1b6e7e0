// Brings a checkout up to date: packages, dist/, then the addon. Plain JavaScript, as it runs before any of them exist.
import { spawnSync } from "node:child_process";
import { statSync } from "node:fs";
import { fileURLToPath } from "node:url";

process.chdir(fileURLToPath(new URL("..", import.meta.url)));

function run(command, ...args) {
  const { status } = spawnSync(command, args, { stdio: "inherit" });
  if (status !== 0) process.exit(status ?? 1);
}

function modifiedAt(path) {
  return statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;
}

if (modifiedAt("node_modules/.package-lock.json") < modifiedAt("package-lock.json")) {
  run("npm", "install", "--no-save", "--include=dev", "--ignore-scripts", "--no-audit", "--loglevel=error");
}
run("npm", "run", "--silent", "prepare");

const { buildAddon } = await import("../dist/program/build-addon.js");
try {
  await buildAddon("build", console.error);
} catch (error) {
  console.error(error.message);
  process.exit(1);
}
