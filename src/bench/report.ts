import { mkdir, writeFile } from "node:fs/promises";
import { dirname } from "node:path";
import { UserError } from "../errors.js";

export type Column<Figures> = [title: string, cell: (figures: Figures) => string | undefined];

const NARROWEST_COLUMN = 7;

/** Prints the head of a Markdown table, and returns what prints a row, so that rows show as they are measured. */
export function startTable<Figures extends { name: string }>(
  names: readonly string[],
  columns: readonly Column<Figures>[],
): (figures: Figures) => void {
  const nameWidth = Math.max(...names.map((name) => name.length));
  const print = (name: string, cellOf: (column: Column<Figures>) => string, filler = " "): void => {
    const cells = columns.map((column) =>
      cellOf(column).padStart(Math.max(NARROWEST_COLUMN, column[0].length), filler),
    );
    console.log(`| ${[name.padEnd(nameWidth, filler), ...cells].join(" | ")} |`);
  };
  print("Case", ([title]) => title);
  print("", () => ":", "-");
  return (figures) => print(figures.name, ([, cell]) => cell(figures) ?? "");
}

export function percent(share: number): string {
  return `${(100 * share).toFixed(0)}%`;
}

export function teraflopsCell(teraflops: number): string {
  return teraflops.toFixed(teraflops < 10 ? 3 : 0);
}

export function microsecondsCell(microseconds: number): string {
  return microseconds.toFixed(microseconds < 100 ? 2 : 0);
}

export function pickCases<Case extends { name: string }>(all: readonly Case[], filter?: RegExp): Case[] {
  const picked = all.filter(({ name }) => filter?.test(name) ?? true);
  if (picked.length === 0) throw new UserError(`No case matches --filter. Names read like "${all[0].name}".`);
  return picked;
}

export async function save(path: string, content: string): Promise<void> {
  try {
    await mkdir(dirname(path), { recursive: true });
    await writeFile(path, content);
  } catch (cause) {
    throw new UserError(`Cannot write ${path}: ${(cause as Error).message}`, { cause });
  }
}

export function saveJson(path: string, report: object): Promise<void> {
  return save(path, `${JSON.stringify(report, null, 2)}\n`);
}
