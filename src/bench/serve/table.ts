import type { Figures } from "./figures.js";

const COLUMNS: [title: string, figure: keyof Figures, decimals: number][] = [
  ["Users", "users", 0],
  ["TTFT p50 ms", "firstTokenMedianMs", 1],
  ["TTFT p99 ms", "firstTokenP99Ms", 1],
  ["ITL p50 ms", "interTokenMedianMs", 2],
  ["ITL p99 ms", "interTokenP99Ms", 2],
  ["Stream tok/s", "streamTokensPerSecond", 1],
  ["Total tok/s", "totalTokensPerSecond", 1],
];

/** Markdown, with columns as wide as their titles, so that rows can be printed as they are measured. */
function row(cell: (column: (typeof COLUMNS)[number]) => string): string {
  return `| ${COLUMNS.map((column) => cell(column).padStart(column[0].length)).join(" | ")} |`;
}

export function tableHeader(): string {
  return `${row(([title]) => title)}\n${row(([title]) => ":".padStart(title.length, "-"))}`;
}

export function tableRow(figures: Figures): string {
  return row(([, figure, decimals]) => figures[figure].toFixed(decimals));
}
