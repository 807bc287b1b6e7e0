import { Command, InvalidArgumentError, Option } from "commander";
import type { SweepOptions } from "../bench/serve/run.js";
import { integerFrom, jsonObject, numberWhere } from "./values.js";

const count = integerFrom(1);

function clientCommand(name: string, description: string): Command {
  return new Command(name)
    .description(description)
    .option("--url <url>", "the server, with no other clients", "http://127.0.0.1:8000")
    .option("--api-key <key>", "the server's key");
}

function serveCommand(): Command {
  return clientCommand("serve", "time an OpenAI-style server over a sweep of concurrent users")
    .option("--model <name>", "the model to ask for (default: the first that the server lists)")
    .addOption(
      new Option("--users <counts>", "numbers of concurrent users, with commas")
        .argParser((value) => value.split(",").map(count))
        .default([1, 4, 16, 64, 256], "1,4,16,64,256"),
    )
    .option("--input-length <tokens>", "the length of each prompt", count, 128)
    .option("--output-length <tokens>", "the length of each reply", count, 128)
    .option("--requests-per-user <count>", "requests that a user sends, one after another, in a repeat", count, 2)
    .option("--repeats <count>", "timed repeats, of which the median is reported", count, 3)
    .option("--warm-up <count>", "untimed requests a user, before each number of users", integerFrom(0), 1)
    .option("--vocabulary <size>", "prompts use random token ids below this", count, 30_000)
    .option("--extra-body <json>", 'fields to add to each request, such as {"temperature":1}', jsonObject, {})
    .option("--label <text>", "the run's name in the table and in plots (default: the model)")
    .option("--json <file>", "save the figures")
    .option("--svg <file>", "save a plot of latency against throughput")
    .action(async (options: SweepOptions) => (await import("../bench/serve/run.js")).runSweep(options));
}

function requestsCommand(): Command {
  return clientCommand("requests", "time a server on each route and kind of request, from tiny to huge")
    .option("--model <name>", "the model to ask for (default: the first that the server lists)")
    .option("--filter <pattern>", 'only cases whose names match, such as "tools|schema"', pattern)
    .option("--output-length <tokens>", "the length of each reply", count, 64)
    .option("--repeats <count>", "repeats, of which the one with the median time is reported", count, 3)
    .option("--json <file>", "save the figures")
    .action(async (options) => (await import("../bench/serve/requests.js")).runRequestBench(options));
}

function draftsCommand(): Command {
  return clientCommand("drafts", "measure a server's speculation on chat, code editing and a quoted passage")
    .option("--max-tokens <tokens>", "the longest reply", count, 160)
    .option("--repeats <count>", "timed repeats, of which the median is reported", count, 3)
    .action(async (options) => (await import("../bench/drafts/run.js")).runDraftBench(options));
}

function plotCommand(): Command {
  return new Command("plot")
    .description("draw saved runs as the series of one plot")
    .argument("<runs...>", "files from `bench serve --json`")
    .requiredOption("--svg <file>", "where to save the plot")
    .option("--title <text>", "the plot's heading")
    .action(async (runs: string[], options) => (await import("../bench/serve/run.js")).plotSweeps(runs, options));
}

function pattern(value: string): RegExp {
  try {
    return new RegExp(value);
  } catch {
    throw new InvalidArgumentError("Expected a regular expression.");
  }
}

function deviceCommand(name: string, description: string): Command {
  return new Command(name)
    .description(description)
    .addOption(new Option("--device <kind>", "where to run").choices(["auto", "cpu", "cuda"]).default("auto"))
    .option("--kernels <name>", "kernels other than the best: avx512, avx2 or portable on CPU, generic on CUDA")
    .option("--threads <count>", "CPU threads (default: one a core)", count);
}

function gemmCommand(): Command {
  const size = numberWhere(
    (value) => value > 0 && value % 16 === 0 && value <= 32_768,
    "a multiple of 16, up to 32768",
  );
  const positive = numberWhere((value) => value > 0, "a number above zero");
  return deviceCommand("gemm", "sweep matrix products in each format, against the device's peak")
    .option("--sizes <sizes>", "square sizes, with commas (default: 128 to 32768, or to 2048 on CPU)", (value) =>
      value.split(",").map(size),
    )
    .option("--filter <pattern>", 'only cases whose names match, such as "square 8192 (fp8|sparse)"', pattern)
    .option("--seconds <count>", "how long to sustain each case", positive, 1)
    .option(
      "--peak <tflops>",
      "the dense 16-bit peak (default: the datasheet's for known cards, or measured)",
      positive,
    )
    .option("--json <file>", "save the figures")
    .option("--svg <file>", "save a plot")
    .action(async (options) => (await import("../bench/gemm/run.js")).runGemmBench(options));
}

function kernelsCommand(): Command {
  return deviceCommand("kernels", "time single ops at real models' shapes, against the device's ceilings")
    .option("--filter <pattern>", 'only cases whose names match, such as "linear.*block rows=16$"', pattern)
    .option("--milliseconds <count>", "how long to time each case", count, 100)
    .option("--json <file>", "save the figures")
    .action(async (options) => (await import("../bench/kernels/run.js")).runKernelBench(options));
}

export function benchCommand(): Command {
  return new Command("bench")
    .description("measure a server or the kernels")
    .addCommand(serveCommand())
    .addCommand(requestsCommand())
    .addCommand(draftsCommand())
    .addCommand(kernelsCommand())
    .addCommand(gemmCommand())
    .addCommand(plotCommand());
}
