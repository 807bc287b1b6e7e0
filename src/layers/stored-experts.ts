import type { ModuleReader } from "../quant/reader.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import type { ChannelRows } from "./mlp.js";

export interface StoredExpert {
  inputs: readonly [gate: ChannelRows, up: ChannelRows];
  down: StoredLinear;
}

export interface ExpertShape {
  hidden: number;
  width: number;
}

export function readExpert(modules: ModuleReader, name: string, { hidden, width }: ExpertShape): StoredExpert {
  const [gate, up, down] = modules.has(`${name}.w1`) ? ["w1", "w3", "w2"] : ["gate_proj", "up_proj", "down_proj"];
  const read = (part: string, rows: number, columns: number): StoredLinear =>
    modules.linear(`${name}.${part}`, { rows, columns }, false);
  return {
    inputs: [{ source: read(gate, width, hidden) }, { source: read(up, width, hidden) }],
    down: read(down, hidden, width),
  };
}

/** Stored as modules `name.0`, `name.1` and so on, or as two tensors that hold them all. */
export function readExperts(modules: ModuleReader, name: string, count: number, shape: ExpertShape): StoredExpert[] {
  const { hidden, width } = shape;
  if (!modules.checkpoint.has(`${name}.gate_up_proj`)) {
    return Array.from({ length: count }, (_, index) => readExpert(modules, `${name}.${index}`, shape));
  }
  const downs = modules.stacked(`${name}.down_proj`, count, { rows: hidden, columns: width });
  return modules.stacked(`${name}.gate_up_proj`, count, { rows: 2 * width, columns: hidden }).map((source, index) => ({
    inputs: [{ source }, { source, firstRow: width }],
    down: downs[index],
  }));
}
