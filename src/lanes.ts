/**
 * Works through `items` in order, `count` at a time, taking each only when a lane is free. After a failure no more
 * start, and those that are running end before it is thrown: so the caller may then close what they use.
 */
export async function inLanes<T>(
  items: Iterable<T>,
  count: number,
  work: (item: T, lane: number) => Promise<void>,
): Promise<void> {
  // A loop that throws closes the generator, which ends the other lanes' loops too.
  const shared = (function* (): Generator<T> {
    yield* items;
  })();
  const runLane = async (_: unknown, lane: number): Promise<void> => {
    for (const item of shared) await work(item, lane);
  };
  const outcomes = await Promise.allSettled(Array.from({ length: count }, runLane));
  for (const outcome of outcomes) if (outcome.status === "rejected") throw outcome.reason;
}
