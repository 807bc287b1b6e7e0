/** From `start` up to, and not including, `end`. */
export interface Range {
  start: number;
  end: number;
}

export function span(start: number, length: number): Range {
  return { start, end: start + length };
}

export function lengthOf({ start, end }: Range): number {
  return end - start;
}
