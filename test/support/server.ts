/** The built CLI in a process of its own. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { fileURLToPath } from "node:url";
import OpenAI from "openai";

const CLI = fileURLToPath(new URL("../../dist/cli/main.js", import.meta.url));

export interface ServerOptions {
  env?: Record<string, string | undefined>;
  /** Runs another copy of the CLI than the checkout's. */
  command?: string[];
}

/** Runs `octavo ARGS`. `exited` gives the exit code, or the signal that ended it. */
export function spawnCli(args: string[], { env, command = [process.execPath, CLI] }: ServerOptions = {}) {
  const child = spawn(command[0], [...command.slice(1), ...args], {
    env: { ...process.env, VLLM_API_KEY: undefined, ...env },
  });
  let output = "";
  for (const stream of [child.stdout, child.stderr]) {
    // Only the end of a very long log is kept.
    stream.setEncoding("utf8").on("data", (text) => {
      output = (output.length > 2 ** 22 ? output.slice(2 ** 21) : output) + text;
    });
  }
  const kill = () => child.kill("SIGKILL");
  process.once("exit", kill);
  const exited = once(child, "close").then(([code, signal]) => {
    process.off("exit", kill);
    return (code ?? signal) as number | string;
  });
  return { process: child, exited, log: () => output };
}

/** Runs `octavo serve ARGS` on a free loopback port, and resolves once it listens. */
export async function startServer(args: string[], options: ServerOptions = {}) {
  const cli = spawnCli(
    ["serve", ...args, "--host", "127.0.0.1", ...(args.includes("--port") ? [] : ["--port", "0"])],
    options,
  );
  const url = await new Promise<string>((resolve, reject) => {
    const look = () => {
      const found = /"url":"([^"]+)"/.exec(cli.log());
      if (!found) return;
      cli.process.stdout.off("data", look);
      resolve(found[1]);
    };
    cli.process.stdout.on("data", look);
    cli.exited.then((status) => reject(new Error(`The server ended (${status}) before it listened:\n${cli.log()}`)));
  });
  return {
    ...cli,
    url,
    client: new OpenAI({ baseURL: `${url}/v1`, apiKey: "unused", maxRetries: 0 }),
    post: (path: string, body: object, signal?: AbortSignal) =>
      fetch(url + path, {
        method: "POST",
        headers: { "content-type": "application/json" },
        body: JSON.stringify(body),
        signal,
      }),
    /** The sum of the series with this name. */
    async metric(name: string) {
      const lines = (await (await fetch(`${url}/metrics`)).text()).split("\n");
      const series = lines.filter((line) => line.startsWith(`${name}{`) || line.startsWith(`${name} `));
      if (series.length === 0) throw new Error(`There is no metric ${name}`);
      return series.reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
    },
    async stop() {
      cli.process.kill("SIGKILL");
      await cli.exited;
    },
  };
}

export type Server = Awaited<ReturnType<typeof startServer>>;
