import { afterEach, expect, test, vi } from "vitest";
import { startProgress } from "../src/progress.js";

afterEach(() => vi.useRealTimers());

test("with no terminal, progress is a log line every five seconds", () => {
  vi.useFakeTimers();
  const lines: string[] = [];
  const progress = startProgress({ info: (line) => lines.push(line) }, "Downloading", { total: 2e9, unit: "bytes" });
  for (let second = 1; second <= 12; second++) {
    vi.advanceTimersByTime(1000);
    progress.update(second * 1e8);
  }
  progress.stop();
  expect(lines).toEqual(["Downloading: 25% (500.0 MB of 2.00 GB)", "Downloading: 50% (1.00 GB of 2.00 GB)"]);
});
