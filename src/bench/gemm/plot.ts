import { type Axis, COLOURS, document, element, linearAxis, MARGIN, pixel, rule, text } from "../svg.js";
import { FORMATS, type Format } from "./cases.js";
import type { GemmFigures } from "./run.js";

const TITLES: Record<GemmFigures["family"], (rows: number) => string> = {
  square: () => "Square products, by size",
  batched: () => "Batches of square products, as count x size",
  model: (rows) => `A model's linears at ${rows === 1 ? "one row" : `${rows} rows`}, as rows x outputs x inputs`,
};
const LEGEND = { bf16: "BF16", fp8: "FP8", sparse: "2:4 sparse FP8", fp4: "FP4" };
const WIDTH = 1100;
const FIRST_PANEL_TOP = 112;
const PANEL_HEIGHT = 200;
const PANEL_PITCH = 270;
const LEGEND_PITCH = 130;
const WIDEST_BAR = 24;

const formats = Object.keys(FORMATS) as Format[];

function titleOf({ family, m }: GemmFigures): string {
  return TITLES[family](m);
}

/** The burst is an outline around, or within, the sustained rate's bar. */
function drawBars(
  { format, teraflops, burstTeraflops }: GemmFigures,
  centre: number,
  width: number,
  y: Axis,
): string[] {
  const index = formats.indexOf(format);
  const bar = (value: number, style: object): string => {
    const [x, height] = [centre + (index - formats.length / 2) * width, y.place(0) - y.place(value)];
    return element("rect", { x, y: y.place(value), width: width - 2, height: height.toFixed(1), ...style });
  };
  return [bar(teraflops, { fill: COLOURS[index] }), bar(burstTeraflops, { fill: "none", stroke: COLOURS[index] })];
}

function drawPanel(cases: GemmFigures[], top: number): string[] {
  const [right, bottom] = [WIDTH - MARGIN / 2, top + PANEL_HEIGHT];
  const labels = [...new Set(cases.map(({ label }) => label))];
  const centreOf = (label: string): number => pixel(MARGIN, right, (labels.indexOf(label) + 0.5) / labels.length);
  const barWidth = Math.min(WIDEST_BAR, Math.floor((right - MARGIN) / labels.length / (formats.length + 1)));
  const rates = cases.flatMap(({ teraflops, burstTeraflops }) => [teraflops, burstTeraflops]);
  const y = linearAxis(rates, bottom, top);
  return [
    text(MARGIN, top - 14, titleOf(cases[0]), { "font-weight": "bold" }),
    ...y.ticks.flatMap((tick) => [
      rule(MARGIN, y.place(tick), right, y.place(tick)),
      text(MARGIN - 8, y.place(tick) + 4, tick, { "text-anchor": "end" }),
    ]),
    ...labels.map((label) => text(centreOf(label), bottom + 16, label, { "text-anchor": "middle" })),
    ...cases.flatMap((figures) => drawBars(figures, centreOf(figures.label), barWidth, y)),
  ];
}

export function drawGemmPlot(cases: GemmFigures[], title: string): string {
  const panels = [...new Set(cases.map(titleOf))].map((panel) => cases.filter((each) => titleOf(each) === panel));
  return document(WIDTH, FIRST_PANEL_TOP + panels.length * PANEL_PITCH - 30, title, [
    text(MARGIN, 47, "TFLOPS. Solid: sustained. Outline: a burst after a rest.", { fill: "#666" }),
    ...formats.flatMap((format, index) => [
      element("rect", { x: MARGIN + index * LEGEND_PITCH, y: 60, width: 12, height: 12, fill: COLOURS[index] }),
      text(MARGIN + index * LEGEND_PITCH + 18, 70, LEGEND[format]),
    ]),
    ...panels.flatMap((members, index) => drawPanel(members, FIRST_PANEL_TOP + index * PANEL_PITCH)),
  ]);
}
