import { existsSync } from "node:fs";
import { join } from "node:path";
import { type ResolveOptions, resolveModelFolder } from "../checkpoint/hub/resolve.js";
import { UserError } from "../errors.js";
import { findInCatalogue, listCatalogue } from "./catalogue.js";

/** With `dummy`, it fetches no weights, and a catalogue model needs no folder. */
export async function findFolder(
  name: string,
  dummy: boolean,
  options: Omit<ResolveOptions, "weights">,
): Promise<string | undefined> {
  const known = existsSync(name) ? undefined : findInCatalogue(name);
  if (known && dummy) return undefined;
  const hubName = known && !name.includes("/") ? known.hubId : name;
  const folder = await resolveModelFolder(hubName, { ...options, weights: !dummy }).catch((error) => {
    if (!(error instanceof UserError) || name.includes("/")) throw error;
    const names = listCatalogue().map((entry) => entry.name);
    throw new UserError(`${error.message}\nThe catalogue has ${names.join(", ")}.`);
  });
  if (existsSync(join(folder, "config.json"))) return folder;
  throw new UserError(`${folder} has no config.json. Name the folder of a model in transformers' layout, or a hub id.`);
}
