import { execFile } from "node:child_process";
import { expect } from "vitest";
import type { Server } from "../support/server.js";

/** Resolves with the standard output; a failure carries both outputs. */
export function run(command: string, args: string[], options: { cwd?: string; env?: object } = {}) {
  const settings = { cwd: options.cwd, env: { ...process.env, ...options.env }, maxBuffer: 2 ** 26 };
  return new Promise<string>((resolve, reject) => {
    execFile(command, args, settings, (error, stdout) =>
      error ? reject(new Error(error.message + stdout)) : resolve(stdout),
    );
  });
}

/** The default model, which the server has to fetch and quantise, knows this. */
export async function expectSensibleAnswer(server: Server) {
  const [{ id: model }] = (await server.client.models.list()).data;
  const messages = [{ role: "user" as const, content: "What is the capital of France?" }];
  const reply = await server.client.chat.completions.create({ model, messages, temperature: 0, max_tokens: 20 });
  expect(reply.choices[0].message.content).toContain("Paris");
}
