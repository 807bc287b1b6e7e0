import { existsSync } from "node:fs";
import { join } from "node:path";
import type { Logger } from "pino";
import { INDEX_FILE, listWeightFiles, SINGLE_FILE } from "../checkpoint/folder.js";
import { resolveModelFolder } from "../checkpoint/hub/resolve.js";
import { findInCatalogue } from "../model/catalogue.js";
import { readModelSource } from "../model/source.js";
import { summarizeModel } from "../model/summary.js";
import { loadAddon } from "../program/addon.js";
import { totalMemoryBytes } from "../ranks/host.js";
import { placeRanks } from "../ranks/placement.js";
import type { Model } from "../ranks/settings.js";
import { engineSettings } from "./engine-flags.js";
import type { ServeFlags } from "./serve-flags.js";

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
async function refuseHopelessDownload(flags: ServeFlags, folder: string): Promise<void> {
  const model = await readModel(flags, true, folder);
  if (await holdsWeights(folder)) return;
  const { estimateStart } = await import("../ranks/estimate.js");
  const settings = engineSettings(flags);
  const placement = await placeRanks(settings, async () => loadAddon().probeCuda());
  const machine = { placement, hostBytes: totalMemoryBytes(), runtimeBytes: 0 };
  (await estimateStart(settings, model, machine, [settings.node])).fit();
}

/** With `dummy`, it fetches no weights, and a catalogue model needs no hub. */
export async function findModel(flags: ServeFlags, logger: Logger, dummy: boolean): Promise<Model> {
  const { model: name, revision, downloadDir } = flags;
  const known = existsSync(name) ? undefined : findInCatalogue(name);
  if (known && dummy) return readModel(flags, dummy);
  const hubName = known && !name.includes("/") ? known.hubId : name;
  const checkConfig = (folder: string): Promise<unknown> =>
    dummy ? readModel(flags, dummy, folder) : refuseHopelessDownload(flags, folder);
  const options = { revision, downloadDir, weights: !dummy, logger, checkConfig };
  return readModel(flags, dummy, await resolveModelFolder(hubName, options));
}
