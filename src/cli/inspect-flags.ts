import { type Command, InvalidArgumentError } from "commander";
import type { CudaCard } from "../program/addon.js";
import { modelCommand, type ServeFlags } from "./serve-flags.js";

export interface InspectFlags extends ServeFlags {
  card?: CudaCard;
  json?: boolean;
}

/** The GiB that CUDA finds on each, which is a little less than it is sold with. */
const CARD_GIBIBYTES: Readonly<Record<string, number>> = { A100: 79.2, H100: 79.2, H200: 139.8, L4: 22, L40S: 44.4 };
const CARDS = `${Object.keys(CARD_GIBIBYTES).join(", ")}, or a size such as 40GiB`;

function card(text: string): CudaCard {
  const name = text.toUpperCase();
  const gibibytes = CARD_GIBIBYTES[name] ?? Number(/^([\d.]+)GIB$/.exec(name)?.[1]);
  if (!(gibibytes > 0)) throw new InvalidArgumentError(`Expected ${CARDS}.`);
  return { name: name in CARD_GIBIBYTES ? name : "the card", capability: 80, memoryBytes: gibibytes * 2 ** 30 };
}

export function inspectCommand(): Command {
  return modelCommand<InspectFlags>("inspect", async (flags) => (await import("./inspect.js")).inspect(flags))
    .description("show a model's architecture, formats and memory plan under serve's flags, without loading weights")
    .optionsGroup("Inspect:")
    .option("--card <name>", `plan for cards that are not here: ${CARDS}`, card)
    .option("--json", "print JSON");
}
