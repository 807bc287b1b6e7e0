import { type Axis, COLOURS, document, element, linearAxis, logAxis, MARGIN, rule, text } from "../svg.js";
import type { Figures } from "./figures.js";
import type { Sweep } from "./load.js";

interface Panel {
  title: string;
  median: keyof Figures;
  p99: keyof Figures;
}

const PANELS: Panel[] = [
  { title: "Inter-token latency (ms)", median: "interTokenMedianMs", p99: "interTokenP99Ms" },
  { title: "Time to first token (ms)", median: "firstTokenMedianMs", p99: "firstTokenP99Ms" },
];
const PANEL_WIDTH = 420;
const PANEL_TOP = 88;
const PANEL_BOTTOM = 388;
const LEGEND_TOP = PANEL_BOTTOM + 64;
const LEGEND_LINE = 20;
const WIDTH = PANELS.length * (MARGIN + PANEL_WIDTH) + MARGIN / 2;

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
  return document(WIDTH, height, title, [
    text(MARGIN, 47, "Solid: median. Dashed: p99. Numbers: concurrent users. Lower and further right is better.", {
      fill: "#666",
    }),
    ...PANELS.flatMap((panel, index) => drawPanel(sweeps, panel, MARGIN + index * (MARGIN + PANEL_WIDTH))),
    ...sweeps.flatMap(drawLegend),
  ]);
}
