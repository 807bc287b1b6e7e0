import { expect, test } from "vitest";
import { REPO, startMockHub } from "../checkpoint/hub/mock-hub.js";
import { type ServerOptions, spawnCli } from "../support/server.js";
import { greedy, ON_CPU, promptOf, sabotage, scratchFolder, serve, writeQuickModel } from "./helpers.js";

const folder = await writeQuickModel();
const brokenFolder = await writeQuickModel({ edit: (tensors) => tensors.delete("model.norm.weight") });
const offline = { env: { HF_HUB_OFFLINE: "1", HF_HUB_CACHE: scratchFolder() } };

async function expectRefusal(args: string[], message: RegExp, options: ServerOptions = offline) {
  const cli = spawnCli(["serve", "--port", "0", ...ON_CPU, ...args], options);
  expect(await cli.exited).toBe(1);
  expect(cli.log()).toMatch(message);
  expect(cli.log()).not.toMatch(/^\s+at /m);
}

test.each([
  ["the default model while offline", [], /SmolLM2-135M-Instruct.*name its folder/],
  ["more ranks than heads", [folder, "-tp", "5"], /4 attention heads\. Lower --tensor-parallel-size/],
  ["a context beyond the model's", [folder, "--max-model-len", "33K"], /33792 is more than the model's 32768/],
  [
    "a context beyond the cache",
    [folder, "--max-model-len", "1k", "--num-gpu-blocks-override", "10"],
    /--max-model-len 160 or less/,
  ],
  ["a folder that holds no model", [scratchFolder()], /has no config\.json\. Name the folder/],
  ["a misspelt catalogue name", ["llama-3.1-8", "--load-format", "dummy"], /The catalogue has .*llama-3\.1-8b/],
  ["a missing tensor", [brokenFolder, "-tp", "2"], /^error: .*model\.norm\.weight/m],
  ["a missing template", [folder, "--chat-template", "absent.jinja"], /absent\.jinja/],
])("%s stops the start with a plain message", (_, args, message) => expectRefusal(args, message));

test("an unsupported model is refused before its weights are downloaded", async () => {
  const hub = await startMockHub({ "config.json": '{"model_type": "mamba"}', "model.safetensors": "weights" });
  const env = { HF_ENDPOINT: hub.url, HF_HUB_CACHE: scratchFolder(), HF_HUB_OFFLINE: "", no_proxy: "127.0.0.1" };
  await expectRefusal([REPO], /model_type is "mamba", which is not supported/, { env });
  expect(hub.transfers().map(({ url }) => url.split("/").at(-1))).toEqual(["config.json"]);
});

test("the operator's limits on replies and logprobs hold", async () => {
  const server = await serve(folder, ["--override-generation-config.max_new_tokens", "5", "--max-logprobs", "2"]);
  const reply = await server.client.completions.create(greedy(promptOf(3), 99_999, { logprobs: 2 }));
  expect([reply.usage?.completion_tokens, reply.choices[0].finish_reason]).toEqual([5, "length"]);
  const refused = server.client.completions.create(greedy(promptOf(3), 1, { prompt_logprobs: 3 }));
  await expect(refused).rejects.toThrow(/400 .*prompt_logprobs.*--max-logprobs/);
});

test("a port in use is refused before the model is read", async () => {
  const server = await serve(folder);
  await expectRefusal(["/absent", "--port", new URL(server.url).port], /EADDRINUSE.*Pick another --port/);
});

test("the context shrinks to the cache, and a sequence can fill it", async () => {
  const server = await serve(folder, ["--num-gpu-blocks-override", "10", "--dtype", "half", "--swap-space", "4"]);
  expect(server.log()).toMatch(
    /no effect.*--swap-space.*bfloat16.*Using the CPU.*cut from the model's 32768 tokens to the 160/s,
  );
  expect((await server.client.completions.create(greedy(promptOf(100), 60))).usage?.total_tokens).toBe(160);
  expect((await server.post("/v1/completions", greedy(promptOf(100), 61))).status).toBe(400);
});

test("a card's cache takes its share of the memory, less the room for graphs", async () => {
  const cards = [{ name: "Pretend", capability: 80, memoryBytes: 1e9 }];
  const flags = ["--device", "auto", "--gpu-memory-utilization", "0.5", "--max-model-len", "64"];
  const server = await serve(folder, flags, sabotage({ cards }));
  // A token costs a key and a value for two heads of 16, in two bytes each. The history has 256 rows of 64.
  expect(server.log()).toContain(
    `"maxSequences":256,"maxStepTokens":2048,"msg":"The KV cache holds ${16 * Math.floor((100e6 - 256 * 64 * 4) / (16 * 128))} tokens`,
  );
});

test.each([
  ["its card", "llama-3.1-70b", "0.9", /needs 14\d\.\d+ GB on .*, which has 80\.00 GB\. Try a smaller model/],
  ["its share", "llama-3.1-8b", "0.1", /needs 16\.\d+ GB .*--gpu-memory-utilization 0\.1 allows 8\.00 GB\. Raise/],
])("a model too large for %s is refused before it takes any memory", (_, model, share, message) => {
  const flags = ["--load-format", "dummy", "--device", "cuda", "--gpu-memory-utilization", share];
  const cards = [{ name: "Pretend", capability: 90, memoryBytes: 80e9 }];
  return expectRefusal([model, ...flags], message, sabotage({ cards }));
});

test("a catalogue name with dummy weights needs no hub, and VLLM_API_KEY guards it", async () => {
  const overrides = ["--hf-overrides", '{"num_hidden_layers":1}', "--hf_overrides.vocab_size=512"];
  const env = { ...offline.env, VLLM_API_KEY: "secret", VLLM_PORT: "tcp://vllm:8000" };
  const server = await serve("qwen3-0.6b", ["--load-format", "dummy", "--kv-cache-dtype", "fp8", ...overrides], {
    env,
  });
  const complete = (prompt: number[]) =>
    server.client.withOptions({ apiKey: "secret" }).completions.create(greedy(prompt, 3));
  expect((await complete([511])).usage?.completion_tokens).toBe(3);
  await expect(complete([512])).rejects.toMatchObject({ status: 400 });
  expect((await server.post("/v1/completions", greedy([1], 1))).status).toBe(401);
});
