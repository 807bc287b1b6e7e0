import { existsSync } from "node:fs";
import { join } from "node:path";
import { INDEX_FILE, listWeightFiles, SINGLE_FILE } from "../checkpoint/folder.js";
import type { ResolveOptions } from "../checkpoint/hub/resolve.js";
import type { ModelSource } from "../model/api.js";
import { findFolder } from "../model/find-folder.js";
import { readModelSource } from "../model/source.js";
import { summarizeModel } from "../model/summary.js";
import { loadAddon } from "../program/addon.js";
import { totalMemoryBytes } from "../ranks/host.js";
import { placeRanks } from "../ranks/placement.js";
import type { Model } from "../ranks/settings.js";
import { engineSettings } from "./engine-flags.js";
import type { ServeFlags } from "./serve-flags.js";

type Logger = ResolveOptions["logger"];

export async function holdsWeights(folder: string): Promise<boolean> {
  if (![SINGLE_FILE, INDEX_FILE].some((name) => existsSync(join(folder, name)))) return false;
  return (await listWeightFiles(folder)).every((name) => existsSync(join(folder, name)));
}

async function readModel(flags: ServeFlags, dummy: boolean, folder?: string): Promise<Model> {
  const { model: name, hfOverrides: overrides, quantization: method } = flags;
  const source = await readModelSource({ folder, name, dummy, overrides, method });
  return { source, summary: summarizeModel(source) };
}

/** Takes all the memory to be free and the runtime to need none, so that it refuses nothing that could start. */
async function refuseHopelessDownload(flags: ServeFlags, folder: string, drafter?: ModelSource): Promise<void> {
  const model = { ...(await readModel(flags, true, folder)), drafter };
  if (await holdsWeights(folder)) return;
  const { estimateStart } = await import("../ranks/estimate.js");
  const settings = engineSettings(flags);
  const placement = await placeRanks(settings, async () => loadAddon().probeCuda());
  const machine = { placement, hostBytes: totalMemoryBytes(), runtimeBytes: (): number => 0 };
  (await estimateStart(settings, model, machine, [settings.node])).fit();
}

async function findDrafter(flags: ServeFlags, logger: Logger, dummy: boolean): Promise<ModelSource | undefined> {
  const { model: name, revision } = flags.speculative;
  if (name === undefined) return undefined;
  const folder = await findFolder(name, dummy, { revision, downloadDir: flags.downloadDir, logger });
  return readModelSource({ folder, name, dummy });
}

export async function findModel(flags: ServeFlags, logger: Logger, dummy: boolean): Promise<Model> {
  const { revision, downloadDir } = flags;
  const drafter = await findDrafter(flags, logger, dummy);
  const checkConfig = (folder: string): Promise<unknown> =>
    dummy ? readModel(flags, dummy, folder) : refuseHopelessDownload(flags, folder, drafter);
  const folder = await findFolder(flags.model, dummy, { revision, downloadDir, logger, checkConfig });
  return { ...(await readModel(flags, dummy, folder)), drafter };
}
