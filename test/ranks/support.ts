import { onTestFinished } from "vitest";
import { greedy, ON_CPU, promptOf, serve } from "../e2e/helpers.js";
import { freePort } from "../support/loopback.js";
import { type Server, type ServerOptions, spawnCli } from "../support/server.js";

export const SECRET = "0123456789abcdef".repeat(2);

/** Starts the nodes of one group on loopback, which end with the test. `lead` resolves once all have loaded. */
export async function planNodes(folder: string, count: number, flags: string[], options: ServerOptions = {}) {
  const shared = [...flags, "--nnodes", `${count}`, "--master-port", `${await freePort()}`];
  const withSecret = { env: { ...options.env, OCTAVO_NODE_SECRET: SECRET } };
  return {
    lead: () => serve(folder, shared, withSecret),
    spawn(node: number, model = folder, more: string[] = []) {
      const own = ["--node-rank", `${node}`, ...(node > 0 ? ["--headless"] : ["--port", "0"]), ...more];
      const cli = spawnCli(["serve", model, ...ON_CPU, ...shared, ...own], withSecret);
      onTestFinished(() => void cli.process.kill("SIGKILL"));
      return cli;
    },
  };
}

/** Small enough that prompts are chunked and sequences are preempted. */
export const CRAMPED = ["--max-num-batched-tokens", "7", "--num-gpu-blocks-override", "12", "--max-model-len", "128"];

/** All at once: penalties and prompt logprobs read the last stage's history, and a grammar's masks come late. */
export function mixedReplies(server: Server) {
  const ask = async (request: object) => {
    const response = await server.post("/v1/completions", { ...request, logprobs: 1, return_token_ids: true });
    const body = await response.json();
    if (!response.ok) throw new Error(JSON.stringify(body));
    return { tokens: body.choices[0].token_ids as number[], logprobs: body.choices[0].logprobs.token_logprobs };
  };
  const requests = [
    greedy(promptOf(40), 30, { echo: true }),
    greedy(promptOf(40), 30, { repetition_penalty: 1.5, frequency_penalty: 1 }),
    greedy(promptOf(1, 1), 50, { temperature: 1, seed: 1 }),
    greedy(promptOf(23, 2), 40, { temperature: 1, seed: 2, presence_penalty: 2 }),
    greedy(promptOf(5, 3), 20, { ignore_eos: false, structured_outputs: { regex: "([a-f][0-9]){20}" } }),
    greedy(promptOf(60, 4), 1),
  ];
  return Promise.all(requests.map(ask));
}
