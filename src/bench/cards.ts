/** A device's dense rate with 16-bit inputs. */
export interface Peak {
  teraflops: number;
  /** The clock that a datasheet assumes. */
  megahertz?: number;
  source: string;
}

/** By the name that the driver gives. The first that matches counts. */
const PEAKS: [name: RegExp, peak: Omit<Peak, "source">][] = [
  [/H[128]00 PCIe/, { teraflops: 756, megahertz: 1620 }],
  [/H[128]00 NVL/, { teraflops: 835, megahertz: 1545 }],
  [/H[128]00/, { teraflops: 989, megahertz: 1830 }],
  [/A[18]00\b/, { teraflops: 312, megahertz: 1410 }],
];

export function datasheetPeak(cardName: string): Peak | undefined {
  const peak = PEAKS.find(([name]) => name.test(cardName))?.[1];
  return peak && { ...peak, source: `from the datasheet, which assumes ${peak.megahertz} MHz` };
}
