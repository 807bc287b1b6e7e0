import { UserError } from "../errors.js";
import { type DeviceOptions, loadAddon, type NativeDevice } from "../program/addon.js";
import { ensureAddonBuilt } from "../program/installed-addon.js";
import { availableCores } from "../ranks/host.js";

export interface DeviceChoice {
  device: "auto" | DeviceOptions["kind"];
  kernels?: string;
  threads?: number;
}

export interface OpenDevice {
  kind: DeviceOptions["kind"];
  device: NativeDevice;
}

/** For steps of up to `tokens` rows. */
export async function openDevice(choice: DeviceChoice, tokens: number): Promise<OpenDevice> {
  await ensureAddonBuilt({ info: console.error });
  const addon = loadAddon();
  const { kernels, threads = availableCores() } = choice;
  const kind = choice.device === "auto" ? (addon.probeCuda().cards.length > 0 ? "cuda" : "cpu") : choice.device;
  const limits = { tokens, sequences: 256, outputs: 256, words: tokens + (1 << 16) };
  try {
    return { kind, device: new addon.Device({ kind, limits, threads, kernels }) };
  } catch (error) {
    throw new UserError(`Cannot open the ${kind} device: ${(error as Error).message}`);
  }
}
