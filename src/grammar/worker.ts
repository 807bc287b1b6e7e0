/** The tasks of a grammar thread. Many `follow` tasks run at once, each asleep until its sequence draws a token. */

import { workerData } from "piscina";
import { MaskChannel } from "../engine/mask-channel.js";
import { type Compiled, Compiler } from "./compiler.js";
import { GrammarError } from "./grammar.js";
import { type CompileTask, type FollowTask, Pulse, type Refusal, type WorkerData } from "./tasks.js";

const { table, pulse } = workerData as WorkerData;
const compiler = new Compiler(table);
const cache = new Map<string | undefined, Compiled>();

export default async function compile({ key, grammar, evicted }: CompileTask): Promise<Refusal | undefined> {
  cache.get(evicted)?.handle.dispose();
  cache.delete(evicted);
  try {
    cache.set(key, await compiler.compile(grammar));
    return undefined;
  } catch (error) {
    if (!(error instanceof GrammarError)) throw error;
    return { problem: error.message, field: error.field, damaged: compiler.aborted };
  }
}

/** Starts from the reply's first token, so it can take over from another thread. Returns false if it is recalled. */
export async function follow({ id, key, memory, recall, ...stops }: FollowTask): Promise<boolean> {
  const channel = new MaskChannel(memory);
  const matcher = await compiler.match(cache.get(key) as Compiled, stops);
  try {
    for (let count = 0; !channel.closed; count++) {
      Atomics.store(pulse, Pulse.sequence, id);
      if (count > 0) matcher.take(memory.tokens[count - 1]);
      const due = channel.posted === count && !channel.hasMask(count);
      const mask = due || matcher.needsEveryMask ? await matcher.mask() : undefined;
      Atomics.store(pulse, Pulse.sequence, 0);
      Atomics.add(pulse, Pulse.masks, 1);
      if (due && mask) {
        memory.mask.set(mask);
        channel.answer(count);
      }
      await channel.waitForToken(count);
      if (stops.stopTokens.includes(memory.tokens[count])) break;
      if (recall && Atomics.load(recall, 0) !== 0) return false;
    }
    return true;
  } finally {
    Atomics.store(pulse, Pulse.sequence, 0);
    matcher.dispose();
  }
}
