/** Preloaded into a server with --import, and so into each rank's thread. helpers.ts describes the settings. */

import { existsSync, readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { isMainThread } from "node:worker_threads";

const { stepMs, fault, cards } = JSON.parse(process.env.SABOTAGE);
const sleep = (milliseconds) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, milliseconds);

const FAULTS = {
  throw() {
    throw new Error("injected fault");
  },
  exit: () => process.exit(0),
  spin() {
    for (;;) sleep(1000);
  },
  // Opening a pipe that has no writer blocks in the kernel, where ending the worker cannot reach it.
  block: () => readFileSync(fault.pipe),
};

/** Rank 0 is in the last stage. */
function rankOf({ tensor = { rank: 0, size: 1 }, pipeline = { rank: 0, size: 1 } } = {}) {
  return (pipeline.size - 1 - pipeline.rank) * tensor.size + tensor.rank;
}

function replaceAddon() {
  const require = createRequire(import.meta.url);
  const path = require.resolve(process.env.OCTAVO_ADDON ?? "../../build/octavo.node");
  const addon = require(path);

  /** A pretend card is the CPU, whose shared group state travels as the NCCL id. */
  function onCpu({ groups, ncclLibrary, limits, abort }) {
    if (ncclLibrary) readFileSync(ncclLibrary);
    const tensor = groups?.tensor && { ...groups.tensor, state: groups.tensor.ncclId };
    return { kind: "cpu", limits, abort, threads: 1, groups: { tensor } };
  }

  class Device extends addon.Device {
    constructor(options) {
      super(options.kind === "cuda" ? onCpu(options) : options);
      this.rank = rankOf(options.groups);
    }

    memory() {
      return cards ? { totalBytes: cards[0].memoryBytes, freeBytes: cards[0].memoryBytes } : super.memory();
    }

    run(program, step) {
      if (step && stepMs) sleep(stepMs);
      if (this.rank === fault?.rank && existsSync(fault.trigger)) FAULTS[fault.kind]();
      super.run(program, step);
    }
  }

  const pretence = cards && {
    probeCuda: () => ({ cards }),
    createNcclId: () => new Uint8Array(new SharedArrayBuffer(addon.groupStateBytes)),
  };
  require.cache[path].exports = {
    ...addon,
    Device,
    ...pretence,
  };
}

if (isMainThread) {
  const workers = [];
  process.on("worker", (worker) => workers.push(worker));
  process.on("SIGUSR2", () => workers[fault.rank].terminate());
}
replaceAddon();
