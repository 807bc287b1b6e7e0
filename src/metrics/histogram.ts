interface Sample {
  metricName: string;
  labels: Record<string, string>;
  value: number;
}

/**
 * A histogram for prom-client's registry. The library's own hashes its labels on every observation, which is too
 * dear for each token, and prints `le="1"` where queries written for vLLM ask for `le="1.0"`.
 */
export class Histogram {
  readonly #bounds: Float64Array;
  readonly #counts: Float64Array;
  #sum = 0;

  constructor(
    readonly name: string,
    readonly help: string,
    bounds: readonly number[],
  ) {
    this.#bounds = Float64Array.from([...bounds, Number.POSITIVE_INFINITY]);
    this.#counts = new Float64Array(this.#bounds.length);
  }

  observe(value: number): void {
    let bucket = 0;
    while (value > this.#bounds[bucket]) bucket++;
    this.#counts[bucket]++;
    this.#sum += value;
  }

  /** Called by the registry at each scrape. */
  get(): { name: string; help: string; type: string; values: Sample[] } {
    const { name, help } = this;
    let count = 0;
    const values = Array.from(this.#bounds, (bound, bucket): Sample => {
      count += this.#counts[bucket];
      return { metricName: `${name}_bucket`, labels: { le: spellBound(bound) }, value: count };
    });
    values.push({ metricName: `${name}_sum`, labels: {}, value: this.#sum });
    values.push({ metricName: `${name}_count`, labels: {}, value: count });
    return { name, help, type: "histogram", values };
  }
}

/** As Python's Prometheus client spells it. */
function spellBound(bound: number): string {
  if (bound === Number.POSITIVE_INFINITY) return "+Inf";
  if (bound >= 1e6 || bound < 1e-4) return bound.toExponential().replace(/(?<=e[+-])\d$/, "0$&");
  return Number.isInteger(bound) ? bound.toFixed(1) : String(bound);
}
