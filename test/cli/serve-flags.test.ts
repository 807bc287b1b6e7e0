import { afterEach, expect, test, vi } from "vitest";
import { type ServeFlags, serveCommand } from "../../src/cli/serve-flags.js";
import { normalizeServeArguments } from "../../src/cli/vllm-words.js";

function parse(line: string | string[]) {
  let parsed: ServeFlags | undefined;
  const words = typeof line === "string" ? line.split(" ").filter(Boolean) : line;
  serveCommand(async (flags) => {
    parsed = flags;
  })
    .exitOverride()
    .configureOutput({ writeErr() {} })
    .parse(normalizeServeArguments(words), { from: "user" });
  return parsed;
}

afterEach(vi.unstubAllEnvs);

test("the defaults serve the default model in FP8 on loopback, and a named model as it is", () => {
  expect(parse("")).toMatchObject({
    model: "HuggingFaceTB/SmolLM2-135M-Instruct",
    quantization: "fp8",
    host: "127.0.0.1",
    port: 8000,
  });
  expect(parse("m")).toMatchObject({
    quantization: undefined,
    tensorParallelSize: 1,
    enablePrefixCaching: true,
    shutdownTimeout: 30,
  });
});

test("a lookup drafts by default, but not for random weights or in a pipeline, which refuses the flag", () => {
  const lines = ["m", "m --load-format dummy", "m -pp 2", "m -sc.method none", "m --speculative_config.method mtp"];
  const methods = lines.map((line) => parse(line)?.speculative.speculation?.method);
  expect(methods).toEqual(["ngram", undefined, undefined, undefined, "mtp"]);
  expect(() => parse("m -pp 2 -sc.method ngram")).toThrow("a pipeline cannot speculate");
});

test.each<[string, Partial<ServeFlags>]>([
  ["--model my_org/my_model", { model: "my_org/my_model", quantization: undefined }],
  ["m --max_num_seqs=8 --served_model_name=a_b=c", { maxNumSeqs: 8, servedModelName: ["a_b=c"] }],
  ["m -tp 4 -pp 1 -q fp8", { tensorParallelSize: 4, quantization: "fp8" }],
  ["-tp=2 m", { tensorParallelSize: 2, model: "m" }],
  ["m --max-model-len 32k --max-num-batched-tokens 32K", { maxModelLen: 32_000, maxNumBatchedTokens: 32_768 }],
  ["m --max-model-len 4.02k", { maxModelLen: 4020 }],
  ["m --max-model-len -1 --max-logprobs -1", { maxModelLen: "auto", maxLogprobs: 20 }],
  [
    "m --served-model-name a b --api-key k1 k2 --api-key k3",
    { servedModelName: ["a", "b"], apiKey: ["k1", "k2", "k3"] },
  ],
  ["--api-key=-k m", { apiKey: ["-k"], model: "m" }],
  ["m --device-ids 0,0", { deviceIds: [0, 0], tensorParallelSize: 2 }],
  ["m -pp 2 --device-ids 0,1,2,3 -ep", { tensorParallelSize: 2, pipelineParallelSize: 2, enableExpertParallel: true }],
  ["m --nnodes 2 --node-rank 1 --device-ids 0", { tensorParallelSize: 2, headless: true, masterPort: 29_501 }],
  ["m --device-ids 2 3", { deviceIds: [2, 3] }],
  ['m --allowed-origins ["https://a.example","*"]', { allowedOrigins: ["https://a.example", "*"] }],
  [
    "m --allowed-origins https://a.example,https://b.example",
    { allowedOrigins: ["https://a.example", "https://b.example"] },
  ],
  ["m --no-enable-prefix-caching --enforce-eager", { enablePrefixCaching: false, enforceEager: true }],
  ["m --enable-prefix-caching --no-enforce-eager", { enablePrefixCaching: true, enforceEager: false }],
  [
    'm --hf-overrides {"a":1} --hf_overrides.rope_scaling.factor 4 --hf-overrides.rope_scaling.rope_type=yarn',
    { hfOverrides: { a: 1, rope_scaling: { factor: 4, rope_type: "yarn" } } },
  ],
  ["m --limit-mm-per-prompt.image 0", { ignored: ["--limit-mm-per-prompt"] }],
  [
    "m -q compressed-tensors --generation-config vllm",
    { quantization: "compressed-tensors", generationConfig: "vllm" },
  ],
  ["m --swap-space 4 --disable_log_requests", { ignored: ["--swap-space", "--disable-log-requests"] }],
])("%s", (line, expected) => {
  expect(parse(line)).toMatchObject(expected);
});

test.each([
  ["m --block-size 24", /power of two/],
  ["m --max-num-seqs 0", /whole number from 1/],
  ["m --port 80.5", /whole number/],
  ["m --gpu-memory-utilization 90", /fraction/],
  ["m --hf-overrides {a:1}", /JSON object/],
  ["m --quantization awq", /fp8/],
  ["m -tp 3 --nnodes 2", /is 3, which 2 nodes cannot share/],
  ["m -pp 2 --nnodes 2 --node-rank 2", /below --nnodes/],
  ["m -pp 2 --nnodes 2 --headless", /node 0 serves the API/],
  ["m -pp 2 --device-ids 0,1,2", /each of the 4 ranks/],
  ["m --max-model-length 9", /Did you mean --max-model-len/],
  ["m --model other", /Drop one/],
  ["m --ssl-keyfile package.json", /--ssl-certfile/],
  ["m -tp 2 --device-ids 0", /each of the 2 ranks/],
  [["m", "--api-key", ""], /empty/],
])("%s is refused", (line, message) => {
  expect(() => parse(line)).toThrow(message);
});

test("flags win over vLLM's variables, and VLLM_PORT is not the port", () => {
  vi.stubEnv("VLLM_API_KEY", "from-env\r\n")
    .stubEnv("VLLM_PORT", "9")
    .stubEnv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "7");
  expect(parse("m")).toMatchObject({ apiKey: ["from-env"], port: 8000, stepTimeout: 7 });
  expect(parse("m --api-key k --step-timeout 2")).toMatchObject({ apiKey: ["k"], stepTimeout: 2 });
});
