#!/usr/bin/env node
import { Command } from "commander";
import { UserError } from "../errors.js";
import { benchCommand } from "./bench.js";
import { inspectCommand } from "./inspect-flags.js";
import { quantizeCommand } from "./quantize.js";
import { serveCommand } from "./serve-flags.js";
import { VERSION } from "./version.js";
import { normalizeServeArguments } from "./vllm-words.js";

// Each command imports its own code only when it runs.
const program = new Command("octavo")
  .description("An OpenAI-compatible inference server for FP8 language models")
  .version(VERSION)
  .enablePositionalOptions()
  .addCommand(serveCommand(async (flags) => (await import("./serve.js")).serve(flags)))
  .addCommand(inspectCommand())
  .addCommand(quantizeCommand())
  .addCommand(benchCommand());

const words = process.argv.slice(2);
try {
  await program.parseAsync(["serve", "inspect"].includes(words[0]) ? normalizeServeArguments(words) : words, {
    from: "user",
  });
} catch (error) {
  console.error(error instanceof UserError ? `error: ${error.message}` : error);
  process.exit(1);
}
