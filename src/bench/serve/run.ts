import { readJson } from "../../checkpoint/json.js";
import { UserError } from "../../errors.js";
import { save, saveJson } from "../report.js";
import { type ServerOptions, withClient } from "./client.js";
import { measurePoint, type Point, type Sweep, type Workload } from "./load.js";
import { drawPlot } from "./plot.js";
import { tableHeader, tableRow } from "./table.js";

export interface SweepOptions extends Omit<Workload, "model">, ServerOptions {
  model?: string;
  users: number[];
  label?: string;
  json?: string;
  svg?: string;
}

function warnOfDoubts(point: Point, { outputLength }: Workload): void {
  if (point.outputTokensPerRequest < outputLength) {
    console.error(
      `Replies averaged ${point.outputTokensPerRequest.toFixed(1)} tokens, not the ${outputLength} asked for.`,
    );
  }
  if (point.clientLoad > 0.9) console.error("The benchmark used a whole core, so the server may be faster than this.");
}

/** Prints a row and saves the files after each number of users, so that a later failure loses nothing. */
export async function runSweep({ url, apiKey, users, label, json, svg, ...options }: SweepOptions): Promise<void> {
  await withClient({ url, apiKey }, async (client) => {
    const workload: Workload = { ...options, model: options.model ?? (await client.firstModel()) };
    const sweep: Sweep = { label: label ?? workload.model, workload, points: [] };
    console.log(`${sweep.label}: ${workload.inputLength} tokens in, ${workload.outputLength} out\n\n${tableHeader()}`);
    for (const count of users) {
      const point = await measurePoint(client, workload, count);
      sweep.points.push(point);
      console.log(tableRow(point));
      warnOfDoubts(point, workload);
      if (json) await saveJson(json, sweep);
      if (svg) await save(svg, drawPlot([sweep]));
    }
  });
}

async function readSweep(path: string): Promise<Sweep> {
  const sweep = (await readJson(path)) as Partial<Sweep>;
  if (!sweep.workload || !Array.isArray(sweep.points) || sweep.points.length === 0) {
    throw new UserError(`${path} is not a run saved by \`octavo bench serve --json\`.`);
  }
  return sweep as Sweep;
}

export async function plotSweeps(paths: string[], { svg, title }: { svg: string; title?: string }): Promise<void> {
  await save(svg, drawPlot(await Promise.all(paths.map(readSweep)), title));
}
