/** Requests whose replies must not depend on how they are scheduled. */

import type { Server } from "../support/server.js";
import { greedy, promptOf } from "./helpers.js";

const sampled = { temperature: 0.9, top_p: 0.9, seed: 7, repetition_penalty: 1.2, frequency_penalty: 0.3 };
const REQUESTS = [
  greedy(promptOf(20), 300),
  greedy(promptOf(150, 1), 40, sampled),
  greedy([...promptOf(100, 1), ...promptOf(30, 2)], 60, { ...sampled, n: 3 }),
  greedy(promptOf(70, 3), 90, { echo: true }),
  greedy([5], 50, { ignore_eos: false, min_tokens: 20, stop_token_ids: [9], logit_bias: { 9: 100 } }),
].map((request) => ({ ...request, logprobs: 2, return_tokens_as_token_ids: true }));

const ask = async (server: Server, request: (typeof REQUESTS)[number]) =>
  (await server.client.completions.create(request)).choices;
export const askTogether = (server: Server) => Promise.all(REQUESTS.map((request) => ask(server, request)));

export async function askInTurn(server: Server) {
  const replies = [];
  for (const request of REQUESTS) replies.push(await ask(server, request));
  return replies;
}
