import { UserError } from "../errors.js";
import type { CudaCard, CudaProbe } from "../program/addon.js";

export interface PlacementOptions {
  device: "auto" | "cpu" | "cuda";
  /** One card for each rank. */
  deviceIds?: number[];
  /** On this node. */
  ranks: number;
  dtype: "bf16" | "f32";
}

/** Where the ranks run, and what suits that device unless the operator says otherwise. */
export interface Placement {
  kind: "cpu" | "cuda";
  /** Each rank's card; empty on CPU. */
  cards: number[];
  /** What each card is, by its index. */
  specs: CudaCard[];
  reason: string;
  defaults: { sequences: number; tokens: number; stepTimeoutSeconds: number; freeRows: number };
}

const LEAST_CAPABILITY = 80;
const LARGE_CARD_BYTES = 70 * 2 ** 30;

function onCpu(reason: string): Placement {
  return {
    kind: "cpu",
    cards: [],
    specs: [],
    reason,
    defaults: { sequences: 64, tokens: 512, stepTimeoutSeconds: 300, freeRows: 16 },
  };
}

export async function placeRanks(options: PlacementOptions, probeCuda: () => Promise<CudaProbe>): Promise<Placement> {
  const { device, deviceIds, ranks } = options;
  if (device === "cpu") {
    if (deviceIds) throw new UserError("--device-ids names CUDA cards. Drop it, or drop --device cpu.");
    return onCpu("--device cpu was given");
  }
  const demand = deviceIds ? "--device-ids" : device === "cuda" ? "--device cuda" : undefined;
  if (options.dtype === "f32") {
    if (demand) throw new UserError(`--dtype float32 runs only on the CPU. Drop it, or drop ${demand}.`);
    return onCpu("--dtype float32 runs only there");
  }

  const probe = await probeCuda();
  const usable = [...probe.cards.keys()].filter((index) => probe.cards[index].capability >= LEAST_CAPABILITY);
  if (usable.length === 0) {
    const found = probe.cards.map((card) => card.name).join(", ");
    const reason = found
      ? `CUDA needs an Ampere card or a later one, and found ${found}`
      : (probe.reason ?? "there is no CUDA card");
    if (demand)
      throw new UserError(`${demand} was given, but no card can be used: ${reason}. Pass --device cpu instead.`);
    return onCpu(reason);
  }

  const choices = usable.map((index) => `${index} (${probe.cards[index].name})`).join(", ");
  const cards = deviceIds ?? usable.slice(0, ranks);
  if (cards.length < ranks) {
    throw new UserError(
      `${ranks} ranks need ${ranks} cards, and the usable ones are ${choices}. Lower --tensor-parallel-size or --pipeline-parallel-size, or check CUDA_VISIBLE_DEVICES.`,
    );
  }
  const unusable = cards.find((index) => !usable.includes(index));
  if (unusable !== undefined) throw new UserError(`--device-ids names card ${unusable}. Choose among ${choices}.`);

  const large = cards.every((index) => probe.cards[index].memoryBytes >= LARGE_CARD_BYTES);
  return {
    kind: "cuda",
    cards,
    specs: probe.cards,
    reason: demand ? `${demand} was given` : `found ${choices}`,
    defaults: { sequences: large ? 1024 : 256, tokens: large ? 8192 : 2048, stepTimeoutSeconds: 60, freeRows: 128 },
  };
}
