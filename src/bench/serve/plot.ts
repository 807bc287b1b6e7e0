import type { Figures } from "./figures.js";
import type { Sweep } from "./load.js";

interface Panel {
  title: string;
  median: keyof Figures;
  p99: keyof Figures;
}

interface Axis {
  ticks: number[];
  place(value: number): number;
}

const PANELS: Panel[] = [
  { title: "Inter-token latency (ms)", median: "interTokenMedianMs", p99: "interTokenP99Ms" },
  { title: "Time to first token (ms)", median: "firstTokenMedianMs", p99: "firstTokenP99Ms" },
];
/** Okabe and Ito's palette, which colour-blind readers can tell apart. */
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
const MARGIN = 64;
const PANEL_WIDTH = 420;
const PANEL_TOP = 88;
const PANEL_BOTTOM = 388;
const LEGEND_TOP = PANEL_BOTTOM + 64;
const LEGEND_LINE = 20;
const WIDTH = PANELS.length * (MARGIN + PANEL_WIDTH) + MARGIN / 2;

function escapeXml(text: string): string {
  return text.replace(/\p{Cc}/gu, " ").replace(/[<>&"]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function element(name: string, attributes: Record<string, string | number>, content = ""): string {
  const pairs = Object.entries(attributes).map(([key, value]) => `${key}="${value}"`);
  return `<${name} ${pairs.join(" ")}>${content}</${name}>`;
}

function text(x: number, y: number, content: string | number, style: Record<string, string | number> = {}): string {
  return element("text", { x, y, ...style }, escapeXml(content.toLocaleString("en-US")));
}

function pixel(from: number, to: number, fraction: number): number {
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

function linearAxis(values: number[], from: number, to: number): Axis {
  const largest = Math.max(...values, 1);
  const step = roundNumber(firstRoundIndexFrom(largest / 7));
  const steps = Math.ceil(largest / step);
  return {
    ticks: Array.from({ length: steps + 1 }, (_, index) => index * step),
    place: (value) => pixel(from, to, value / (steps * step)),
  };
}

/** Latencies span decades between one user's median and a full server's p99. Zeros sit on the lowest tick. */
function logAxis(values: number[], from: number, to: number): Axis {
  const high = firstRoundIndexFrom(Math.max(...values));
  const low = firstRoundIndexFrom(Math.min(...values.filter((value) => value > 0), roundNumber(high))) - 1;
  const [lowest, highest] = [roundNumber(low), roundNumber(high)];
  return {
    ticks: Array.from({ length: high - low + 1 }, (_, index) => roundNumber(low + index)),
    place: (value) => pixel(from, to, Math.log(Math.max(value / lowest, 1)) / Math.log(highest / lowest)),
  };
}

function drawSeries(points: Figures[], panel: Panel, x: Axis, y: Axis, series: number): string[] {
  const colour = COLOURS[series % COLOURS.length];
  const place = (point: Figures, figure: keyof Figures) => [
    x.place(point.totalTokensPerSecond),
    y.place(point[figure]),
  ];
  const line = (figure: keyof Figures, style: object): string =>
    element("polyline", {
      points: points.map((point) => place(point, figure)).join(" "),
      fill: "none",
      stroke: colour,
      ...style,
    });
  const marks = points.flatMap((point) => {
    const [cx, cy] = place(point, panel.median);
    // Neighbouring series put their labels on opposite sides, as their lines are often close.
    const labelY = cy + (series % 2 === 0 ? 16 : -8);
    return [
      element("circle", { cx, cy, r: 3.5, fill: colour }),
      text(cx, labelY, point.users, { fill: colour, "font-size": 10, "text-anchor": "middle" }),
    ];
  });
  return [
    line(panel.p99, { "stroke-dasharray": "4 4", opacity: 0.6 }),
    line(panel.median, { "stroke-width": 2 }),
    ...marks,
  ];
}

function drawPanel(sweeps: Sweep[], panel: Panel, left: number): string[] {
  const points = sweeps.flatMap((sweep) => sweep.points);
  const right = left + PANEL_WIDTH;
  const throughputs = points.map((point) => point.totalTokensPerSecond);
  const latencies = points.flatMap((point) => [point[panel.median], point[panel.p99]]);
  const x = linearAxis(throughputs, left, right);
  const y = logAxis(latencies, PANEL_BOTTOM, PANEL_TOP);
  const rule = (x1: number, y1: number, x2: number, y2: number) =>
    element("line", { x1, y1, x2, y2, stroke: "#e2e2e2" });
  return [
    text(left, PANEL_TOP - 14, panel.title, { "font-weight": "bold" }),
    ...x.ticks.flatMap((tick) => [
      rule(x.place(tick), PANEL_TOP, x.place(tick), PANEL_BOTTOM),
      text(x.place(tick), PANEL_BOTTOM + 18, tick, { "text-anchor": "middle" }),
    ]),
    ...y.ticks.flatMap((tick) => [
      rule(left, y.place(tick), right, y.place(tick)),
      text(left - 8, y.place(tick) + 4, tick, { "text-anchor": "end" }),
    ]),
    text((left + right) / 2, PANEL_BOTTOM + 38, "Total output (tokens/s)", { "text-anchor": "middle" }),
    ...sweeps.flatMap((sweep, series) => drawSeries(sweep.points, panel, x, y, series)),
  ];
}

function drawLegend({ label, workload }: Sweep, series: number): string[] {
  const y = LEGEND_TOP + series * LEGEND_LINE;
  return [
    element("rect", { x: MARGIN, y: y - 6, width: 22, height: 4, fill: COLOURS[series % COLOURS.length] }),
    text(MARGIN + 30, y, `${label} (${workload.inputLength} tokens in, ${workload.outputLength} out)`),
  ];
}

/** Latency against throughput, one series a sweep. */
export function drawPlot(sweeps: Sweep[], title = "Latency against throughput"): string {
  const height = LEGEND_TOP + sweeps.length * LEGEND_LINE;
  const parts = [
    `<title>${escapeXml(title)}</title>`,
    element("rect", { width: WIDTH, height, fill: "#fff" }),
    text(MARGIN, 28, title, { "font-size": 16, "font-weight": "bold" }),
    text(MARGIN, 47, "Solid: median. Dashed: p99. Numbers: concurrent users. Lower and further right is better.", {
      fill: "#666",
    }),
    ...PANELS.flatMap((panel, index) => drawPanel(sweeps, panel, MARGIN + index * (MARGIN + PANEL_WIDTH))),
    ...sweeps.flatMap(drawLegend),
  ];
  const frame = { xmlns: "http://www.w3.org/2000/svg", width: WIDTH, height, viewBox: `0 0 ${WIDTH} ${height}` };
  return `${element("svg", { ...frame, "font-family": "sans-serif", "font-size": 12, fill: "#222" }, `\n${parts.join("\n")}\n`)}\n`;
}
