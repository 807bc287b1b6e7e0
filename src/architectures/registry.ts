import { readdir } from "node:fs/promises";
import { basename, extname } from "node:path";
import type { Config } from "../checkpoint/config.js";
import type { Architecture, Families } from "./architecture.js";

async function findFamilies(): Promise<Families> {
  const own = basename(import.meta.url);
  const names = await readdir(new URL(".", import.meta.url));
  const siblings = names.filter((name) => name !== own && extname(name) === extname(own));
  const modules = await Promise.all(siblings.map((name) => import(new URL(name, import.meta.url).href)));
  return Object.assign({}, ...modules.map(({ FAMILIES }) => FAMILIES));
}

const families = await findFamilies();

export function readArchitecture(config: Config): Architecture & { name: string } {
  const name = config.choice("model_type", Object.keys(families).sort());
  return { name, ...families[name](config) };
}
