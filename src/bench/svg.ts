export interface Axis {
  ticks: number[];
  place(value: number): number;
}

/** Okabe and Ito's palette, which colour-blind readers can tell apart. */
export const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
export const MARGIN = 64;

function escapeXml(text: string): string {
  return text.replace(/\p{Cc}/gu, " ").replace(/[<>&"]/g, (character) => `&#${character.charCodeAt(0)};`);
}

export function element(name: string, attributes: Record<string, string | number>, content = ""): string {
  const pairs = Object.entries(attributes).map(([key, value]) => `${key}="${value}"`);
  return `<${name} ${pairs.join(" ")}>${content}</${name}>`;
}

export function text(
  x: number,
  y: number,
  content: string | number,
  style: Record<string, string | number> = {},
): string {
  return element("text", { x, y, ...style }, escapeXml(content.toLocaleString("en-US")));
}

export function pixel(from: number, to: number, fraction: number): number {
  return Math.round(10 * (from + (to - from) * fraction)) / 10;
}

/** 1, 2, 5, 10, 20 and so on, for indexes 0, 1, 2, 3, 4; negative indexes give fractions. */
function roundNumber(index: number): number {
  const decade = Math.floor(index / 3);
  return [1, 2, 5][index - 3 * decade] * 10 ** decade;
}

function firstRoundIndexFrom(value: number): number {
  let index = -6;
  while (roundNumber(index) < value) index++;
  return index;
}

export function linearAxis(values: number[], from: number, to: number): Axis {
  const largest = Math.max(...values, 1);
  const step = roundNumber(firstRoundIndexFrom(largest / 7));
  const steps = Math.ceil(largest / step);
  return {
    ticks: Array.from({ length: steps + 1 }, (_, index) => index * step),
    place: (value) => pixel(from, to, value / (steps * step)),
  };
}

/** Latencies span decades between one user's median and a full server's p99. Zeros sit on the lowest tick. */
export function logAxis(values: number[], from: number, to: number): Axis {
  const high = firstRoundIndexFrom(Math.max(...values));
  const low = firstRoundIndexFrom(Math.min(...values.filter((value) => value > 0), roundNumber(high))) - 1;
  const [lowest, highest] = [roundNumber(low), roundNumber(high)];
  return {
    ticks: Array.from({ length: high - low + 1 }, (_, index) => roundNumber(low + index)),
    place: (value) => pixel(from, to, Math.log(Math.max(value / lowest, 1)) / Math.log(highest / lowest)),
  };
}

export function rule(x1: number, y1: number, x2: number, y2: number): string {
  return element("line", { x1, y1, x2, y2, stroke: "#e2e2e2" });
}

/** A whole file, on white, with its title as a heading. */
export function document(width: number, height: number, title: string, parts: string[]): string {
  const heading = [
    `<title>${escapeXml(title)}</title>`,
    element("rect", { width, height, fill: "#fff" }),
    text(MARGIN, 28, title, { "font-size": 16, "font-weight": "bold" }),
  ];
  const frame = { xmlns: "http://www.w3.org/2000/svg", width, height, viewBox: `0 0 ${width} ${height}` };
  const style = { "font-family": "sans-serif", "font-size": 12, fill: "#222" };
  return `${element("svg", { ...frame, ...style }, `\n${[...heading, ...parts].join("\n")}\n`)}\n`;
}
