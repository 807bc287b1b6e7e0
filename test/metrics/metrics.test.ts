import { expect, test } from "vitest";
import { Histogram } from "../../src/metrics/histogram.js";
import { CHAT, COMPLETIONS, HELLO, startApi } from "../http/harness.js";
import { bytesOf } from "../text/folders.js";

test("buckets are cumulative, include their bound, and are spelled as Python spells them", () => {
  const histogram = new Histogram("h", "", [0.00005, 0.25, 1, 2560, 1e6]);
  for (const value of [0.25, 0.5, 2e6]) histogram.observe(value);
  expect(histogram.get().values.map(({ metricName, labels, value }) => `${labels.le ?? metricName} ${value}`)).toEqual([
    "5e-05 0",
    "0.25 1",
    "1.0 2",
    "2560.0 2",
    "1e+06 2",
    "+Inf 3",
    "h_sum 2000000.75",
    "h_count 3",
  ]);
});

test("every bound of vLLM's is there", async () => {
  const samples = await (await startApi()).metrics();
  const bounds = {
    time_to_first_token_seconds:
      "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0 40.0 80.0 160.0 640.0 2560.0",
    inter_token_latency_seconds:
      "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5 5.0 7.5 10.0 20.0 40.0 80.0",
    e2e_request_latency_seconds:
      "0.3 0.5 0.8 1.0 1.5 2.0 2.5 5.0 10.0 15.0 20.0 30.0 40.0 50.0 60.0 120.0 240.0 480.0 960.0 1920.0 7680.0",
    request_prompt_tokens: "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0 +Inf",
  };
  const names = Object.entries(bounds).flatMap(([name, list]) =>
    list.split(" ").map((le) => `vllm:${name}_bucket{le="${le}"}`),
  );
  expect(names.filter((name) => samples[name] !== 0)).toEqual([]);
});

test("counters equal what clients were sent", async () => {
  const api = await startApi();
  Object.assign(api.engine, { script: bytesOf("abcdef"), tokensPerStep: 4 });
  const usages = [
    (await api.json(COMPLETIONS, { prompt: ["1234", "56"], n: 2, max_tokens: 9 })).usage,
    (await api.stream(CHAT, { messages: HELLO, stop: "b", stream_options: { include_usage: true } })).at(-1).usage,
  ];
  await api.post(COMPLETIONS, { prompt: [] });
  expect(await api.metrics()).toMatchObject({
    "vllm:prompt_tokens_total": usages[0].prompt_tokens + usages[1].prompt_tokens,
    "vllm:prompt_tokens_cached_total": 3 + usages[1].prompt_tokens_details.cached_tokens,
    "vllm:generation_tokens_total": 4 * 9 + 2,
    "vllm:request_generation_tokens_sum": usages[0].completion_tokens + usages[1].completion_tokens,
    'vllm:request_success_total{finished_reason="length"}': 4,
    'vllm:request_success_total{finished_reason="stop"}': 1,
    'vllm:request_success_total{finished_reason="abort"}': 0,
    "vllm:time_to_first_token_seconds_count": 5,
    "vllm:inter_token_latency_seconds_count": 4 * 2,
    "vllm:e2e_request_latency_seconds_count": 5,
    "vllm:request_queue_time_seconds_sum": expect.closeTo(0.01, 6),
    "vllm:request_max_num_generation_tokens_sum": 9 + 2,
    "vllm:request_params_n_sum": 3,
    'octavo:http_requests_total{route="/v1/completions",status="400"}': 1,
  });
});

test("steps set the gauges, and a report with no tokens is not a step", async () => {
  const api = await startApi();
  const counts = { preemptions: 1, prefixQueryTokens: 40, prefixHitTokens: 32, running: 3, waiting: 2, usedBlocks: 25 };
  const step = { ...counts, usedStates: 6, tokens: 8, deviceSeconds: 0.004, hostGapSeconds: 0.0001, bytesRead: 1000 };
  api.engine.report({ ...step, speculation: { drafts: 3, draftTokens: 7, accepted: [2, 1] } });
  api.engine.report({ ...step, tokens: 0, preemptions: 0, prefixQueryTokens: 0, prefixHitTokens: 0, running: 1 });
  expect(await api.metrics()).toMatchObject({
    "vllm:num_requests_running": 1,
    "vllm:num_requests_waiting": 2,
    "vllm:kv_cache_usage_perc": 0.25,
    "octavo:state_usage_ratio": 0.75,
    "vllm:spec_decode_num_drafts_total": 3,
    "vllm:spec_decode_num_draft_tokens_total": 7,
    "vllm:spec_decode_num_accepted_tokens_total": 3,
    'vllm:spec_decode_num_accepted_tokens_per_pos_total{position="1"}': 1,
    'vllm:spec_decode_num_accepted_tokens_per_pos_total{position="2"}': 0,
    "vllm:prefix_cache_queries_total": 40,
    "vllm:prefix_cache_hits_total": 32,
    "vllm:num_preemptions_total": 1,
    "vllm:iteration_tokens_total_sum": 8,
    'vllm:cache_config_info{block_size="16",num_gpu_blocks="100",enable_prefix_caching="True"}': 1,
    "octavo:step_seconds_count": 1,
    "octavo:step_seconds_sum": 0.004,
    "octavo:host_gap_seconds_sum": 0.0001,
    "octavo:memory_read_bytes_total": 1000,
    'octavo:device_memory_used_bytes{rank="1",device="card 1"}': 31,
  });
});
