import { Counter, collectDefaultMetrics, Gauge, type Metric, Registry } from "prom-client";
import type { Engine } from "../engine/api.js";
import {
  countBuckets,
  FIRST_TOKEN_BUCKETS,
  HOST_GAP_BUCKETS,
  REQUEST_BUCKETS,
  STEP_TOKEN_BUCKETS,
  TOKEN_GAP_BUCKETS,
} from "./buckets.js";
import { Histogram } from "./histogram.js";

const FINISH_REASONS = ["stop", "length", "abort", "error"] as const;
const REFUSAL_REASONS = ["overloaded", "draining", "failed"] as const;
export type FinishReason = (typeof FINISH_REASONS)[number];
export type RefusalReason = (typeof REFUSAL_REASONS)[number];

/** Every series of one server. The engine's series keep themselves up to date; requests report to the fields. */
export class Metrics {
  readonly contentType = Registry.PROMETHEUS_CONTENT_TYPE;
  readonly #registry = new Registry();

  readonly promptTokens = this.#counter("vllm:prompt_tokens_total", "Prompt tokens processed.");
  readonly cachedTokens = this.#counter("vllm:prompt_tokens_cached_total", "Prompt tokens found in the cache.");
  readonly generatedTokens = this.#counter("vllm:generation_tokens_total", "Tokens generated for clients.");
  readonly finished = this.#counter("vllm:request_success_total", "Sequences ended.", ["finished_reason"]);
  readonly replies = this.#counter("octavo:http_requests_total", "HTTP requests ended.", ["route", "status"]);
  readonly refusals = this.#counter("octavo:requests_refused_total", "Requests refused with a 503.", ["reason"]);

  readonly firstToken = this.#histogram(
    "vllm:time_to_first_token_seconds",
    "From arrival to the first token.",
    FIRST_TOKEN_BUCKETS,
  );
  readonly tokenGap = this.#histogram(
    "vllm:inter_token_latency_seconds",
    "Between a sequence's successive outputs.",
    TOKEN_GAP_BUCKETS,
  );
  readonly meanTokenGap = this.#histogram(
    "vllm:request_time_per_output_token_seconds",
    "A sequence's mean time for each token after the first.",
    TOKEN_GAP_BUCKETS,
  );
  readonly totalTime = this.#duration("vllm:e2e_request_latency_seconds", "From arrival to the last token.");
  readonly queueTime = this.#duration("vllm:request_queue_time_seconds", "Waiting to be scheduled.");
  readonly prefillTime = this.#duration("vllm:request_prefill_time_seconds", "From scheduling to the first token.");
  readonly decodeTime = this.#duration("vllm:request_decode_time_seconds", "From the first token to the last.");
  readonly inferenceTime = this.#duration("vllm:request_inference_time_seconds", "From scheduling to the last token.");
  readonly choiceCount = this.#histogram("vllm:request_params_n", "A request's n.", countBuckets(20));
  readonly promptLength: Histogram;
  readonly replyLength: Histogram;
  readonly longestReply: Histogram;
  readonly maxTokens: Histogram;

  constructor(engine: Engine, modelName: string) {
    this.#registry.setDefaultLabels({ model_name: modelName, engine: "0" });
    const lengths = countBuckets(engine.info.maxModelLength);
    this.promptLength = this.#histogram("vllm:request_prompt_tokens", "A sequence's prompt tokens.", lengths);
    this.replyLength = this.#histogram("vllm:request_generation_tokens", "A sequence's generated tokens.", lengths);
    this.longestReply = this.#histogram(
      "vllm:request_max_num_generation_tokens",
      "A request's longest choice.",
      lengths,
    );
    this.maxTokens = this.#histogram("vllm:request_params_max_tokens", "A sequence's max_tokens.", lengths);
    for (const reason of FINISH_REASONS) this.finished.inc({ finished_reason: reason }, 0);
    for (const reason of REFUSAL_REASONS) this.refusals.inc({ reason }, 0);
    this.#watchSteps(engine);
    this.#watchDrafts(engine);
    this.#watchRanks(engine);
    collectDefaultMetrics({ register: this.#registry });
  }

  scrape(): Promise<string> {
    return this.#registry.metrics();
  }

  #watchSteps(engine: Engine): void {
    const { blockSize, blockCount, stateCount, prefixCaching } = engine.info;
    const cache = {
      block_size: blockSize,
      num_gpu_blocks: blockCount,
      enable_prefix_caching: prefixCaching ? "True" : "False",
    };
    this.#gauge("vllm:cache_config_info", "The KV cache's settings.", Object.keys(cache)).set(cache, 1);
    const running = this.#gauge("vllm:num_requests_running", "Sequences in the running batch.");
    const waiting = this.#gauge("vllm:num_requests_waiting", "Sequences waiting to run.");
    const usage = this.#gauge("vllm:kv_cache_usage_perc", "Share of KV blocks in use, from 0 to 1.");
    const states = this.#gauge("octavo:state_usage_ratio", "Share of the recurrent state's slots in use, from 0 to 1.");
    const queries = this.#counter("vllm:prefix_cache_queries_total", "Tokens looked up in the prefix cache.");
    const hits = this.#counter("vllm:prefix_cache_hits_total", "Tokens found in the prefix cache.");
    const preemptions = this.#counter("vllm:num_preemptions_total", "Sequences put back in the queue.");
    const bytesRead = this.#counter(
      "octavo:memory_read_bytes_total",
      "Weight and cache bytes that rank 0 had to read.",
    );
    const stepTokens = this.#histogram("vllm:iteration_tokens_total", "Tokens computed in a step.", STEP_TOKEN_BUCKETS);
    const stepTime = this.#histogram("octavo:step_seconds", "A step's time on the device.", TOKEN_GAP_BUCKETS);
    const hostGap = this.#histogram("octavo:host_gap_seconds", "Device idle time before a step.", HOST_GAP_BUCKETS);
    engine.onStep((step) => {
      running.set(step.running);
      waiting.set(step.waiting);
      usage.set(step.usedBlocks / blockCount);
      states.set(step.usedStates / Math.max(stateCount, 1));
      queries.inc(step.prefixQueryTokens);
      hits.inc(step.prefixHitTokens);
      preemptions.inc(step.preemptions);
      if (step.tokens === 0) return;
      bytesRead.inc(step.bytesRead);
      stepTokens.observe(step.tokens);
      stepTime.observe(step.deviceSeconds);
      hostGap.observe(step.hostGapSeconds);
    });
  }

  #watchDrafts(engine: Engine): void {
    const counter = (name: string, help: string, labels?: string[]): Counter =>
      this.#counter(`vllm:spec_decode_num_${name}_total`, help, labels);
    const drafts = counter("drafts", "Times that a sequence's drafts were verified.");
    const tokens = counter("draft_tokens", "Draft tokens verified.");
    const accepted = counter("accepted_tokens", "Draft tokens accepted.");
    const byPosition = counter("accepted_tokens_per_pos", "Draft tokens accepted, by their place.", ["position"]);
    for (let position = 0; position < engine.info.mostDrafts; position++) byPosition.inc({ position }, 0);
    engine.onStep(({ speculation }) => {
      if (!speculation) return;
      drafts.inc(speculation.drafts);
      tokens.inc(speculation.draftTokens);
      for (const [position, count] of speculation.accepted.entries()) {
        accepted.inc(count);
        byPosition.inc({ position }, count);
      }
    });
  }

  #watchRanks(engine: Engine): void {
    const labels = ["rank", "device"];
    const up = this.#gauge("octavo:rank_up", "1 until the rank dies or hangs.", labels);
    const used = this.#gauge("octavo:device_memory_used_bytes", "Device memory in use after start-up.", labels);
    const total = this.#gauge("octavo:device_memory_total_bytes", "The device's memory.", labels);
    const update = (): void => {
      for (const [rank, { device, usedMemoryBytes, totalMemoryBytes }] of engine.info.ranks.entries()) {
        up.set({ rank, device }, engine.failure?.rank === rank ? 0 : 1);
        used.set({ rank, device }, usedMemoryBytes);
        total.set({ rank, device }, totalMemoryBytes);
      }
    };
    update();
    engine.onFailure(update);
  }

  #counter(name: string, help: string, labelNames: string[] = []): Counter {
    return new Counter({ name, help, labelNames, registers: [this.#registry] });
  }

  #gauge(name: string, help: string, labelNames: string[] = []): Gauge {
    return new Gauge({ name, help, labelNames, registers: [this.#registry] });
  }

  #histogram(name: string, help: string, bounds: readonly number[]): Histogram {
    const histogram = new Histogram(name, help, bounds);
    this.#registry.registerMetric(histogram as unknown as Metric);
    return histogram;
  }

  #duration(name: string, help: string): Histogram {
    return this.#histogram(name, help, REQUEST_BUCKETS);
  }
}
