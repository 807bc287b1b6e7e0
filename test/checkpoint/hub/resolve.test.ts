import { execFile, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { connect } from "node:net";
import { dirname, join } from "node:path";
import { pipeline } from "node:stream";
import { promisify } from "node:util";
import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import { resolveModelFolder } from "../../../src/checkpoint/hub/resolve.js";
import { listenOnLoopback } from "../../support/loopback.js";
import { scratchFolders } from "../../support/scratch-folders.js";
import { REPO, refuse, sha256, startMockHub } from "./mock-hub.js";

const newFolder = scratchFolders();
const WEIGHTS = randomBytes(300_000);
const FILES = { "config.json": "{}\n", "tokenizer.json": '{"a":1}', "model.safetensors": WEIGHTS };
const logger = { info: vi.fn(), warn: vi.fn() };
let home: string;
let hub: Awaited<ReturnType<typeof startMockHub>>;

const download = (options = {}, model = REPO) => resolveModelFolder(model, { weights: true, logger, ...options });
const cached = (...parts: string[]) => join(home, "hub", "models--acme--tiny", ...parts);
const weightsBlob = () => cached("blobs", sha256(WEIGHTS));
const partialBlob = () => `${weightsBlob()}.incomplete`;
const index = (...names: string[]) => JSON.stringify({ weight_map: { ...names } });
const otherProcess = [
  "--input-type=module",
  "--eval",
  `import { resolveModelFolder } from "./dist/checkpoint/hub/resolve.js";
   await resolveModelFolder("${REPO}", { weights: true, logger: console });`,
];

function expectWholeWeights(folder: string) {
  expect(sha256(readFileSync(join(folder, "model.safetensors")))).toBe(sha256(WEIGHTS));
}

function onWeights(reply: (response) => void, times = Number.POSITIVE_INFINITY) {
  let calls = 0;
  hub.intercept = (request, response) => {
    if (!request.url?.endsWith(".safetensors") || calls++ >= times) return false;
    reply(response);
    return true;
  };
}

async function expectNothingServable() {
  expect(existsSync(weightsBlob())).toBe(false);
  vi.stubEnv("HF_HUB_OFFLINE", "1");
  await expect(download({ revision: hub.commit })).rejects.toThrow("no whole copy");
  vi.stubEnv("HF_HUB_OFFLINE", "");
}

beforeEach(async () => {
  home = newFolder();
  hub = await startMockHub(FILES);
  for (const name of Object.keys(process.env)) {
    if (/^(HF_|HUGGING|TRANSFORMERS_)|_proxy$/i.test(name)) vi.stubEnv(name, undefined);
  }
  vi.stubEnv("HF_HOME", home);
  vi.stubEnv("HF_ENDPOINT", `${hub.url}/`);
});

afterEach(() => {
  vi.unstubAllEnvs();
  vi.clearAllMocks();
});

describe("the cache", () => {
  test("has the Python client's layout", async () => {
    const folder = await download();
    expect(folder).toBe(cached("snapshots", hub.commit));
    expect(readFileSync(cached("refs", "main"), "utf8")).toBe(hub.commit);
    // From `echo {} | git hash-object --stdin`.
    expect(readlinkSync(join(folder, "config.json"))).toBe("../../blobs/0967ef424bce6791893e9a57bb952f80fd536e93");
    expect(readlinkSync(join(folder, "model.safetensors"))).toBe(`../../blobs/${sha256(WEIGHTS)}`);
    expectWholeWeights(folder);
  });

  test("takes only the files that serving reads, and the shards together", async () => {
    const wanted = { "config.json": "{}", "chat_template.jinja": "x", "a.safetensors": "a", "b.safetensors": "b" };
    const unwanted = { "pytorch_model.bin": "p", "consolidated.safetensors": "c", "modeling.py": "m" };
    hub.push("main", {
      ...wanted,
      ...unwanted,
      "model.safetensors.index.json": index("a.safetensors", "b.safetensors", "a.safetensors"),
    });
    const held: (() => void)[] = [];
    onWeights((response) => {
      held.push(() => response.end(response.req.url.endsWith("a.safetensors") ? "a" : "b"));
      if (held.length === 2) for (const release of held) release();
    });
    expect(readdirSync(await download()).sort()).toEqual(
      [...Object.keys(wanted), "model.safetensors.index.json"].sort(),
    );
  });

  test("skips the weights when they are not wanted, and adds them later", async () => {
    expect(readdirSync(await download({ weights: false })).sort()).toEqual(["config.json", "tokenizer.json"]);
    expectWholeWeights(await download());
  });

  test("follows a branch to its new commit without fetching unchanged files again", async () => {
    await download();
    const commit = hub.push("main", { ...FILES, "config.json": '{"new":true}' });
    expect(await download()).toBe(cached("snapshots", commit));
    expect(hub.transfers().map(({ url }) => url.split("/").pop())).toEqual([...Object.keys(FILES), "config.json"]);
  });

  test("serves other branches and commits", async () => {
    const commit = hub.push("refs/pr/1", { ...FILES, "config.json": '{"new":true}' });
    expect(await download({ revision: "refs/pr/1" })).toBe(cached("snapshots", commit));
    expect(await download({ revision: hub.commit })).toBe(cached("snapshots", hub.commit));
    expect(readdirSync(cached("refs"))).toEqual(["refs"]);
  });

  test("replaces a blob that another program left short", async () => {
    await download();
    writeFileSync(weightsBlob(), WEIGHTS.subarray(0, 10));
    expectWholeWeights(await download());
  });

  test("moves with HF_HUB_CACHE and --download-dir", async () => {
    vi.stubEnv("HF_HUB_CACHE", join(home, "variable"));
    expect(await download()).toContain(join(home, "variable", "models--acme--tiny"));
    expect(await download({ downloadDir: join(home, "flag") })).toContain(join(home, "flag", "models--acme--tiny"));
  });

  test("is filled once by processes that start together", async () => {
    onWeights((response) => setTimeout(() => response.end(WEIGHTS), 1000));
    await Promise.all([1, 2, 3].map(() => promisify(execFile)(process.execPath, otherProcess)));
    expect(hub.transfers("model.safetensors")).toHaveLength(1);
    expectWholeWeights(cached("snapshots", hub.commit));
  });
});

describe("a broken transfer", () => {
  test("goes on from where the reply stopped", async () => {
    onWeights((response) => response.end(WEIGHTS.subarray(0, 1000)), 1);
    expectWholeWeights(await download());
    expect(hub.transfers("model.safetensors").map(({ range }) => range)).toEqual([undefined, "bytes=1000-"]);
  });

  test.each([
    ["a 503", (response) => refuse(response, 503)],
    ["a dropped connection", (response) => response.write("", () => response.destroy())],
  ])("is tried again after %s", async (_, reply) => {
    onWeights(reply, 1);
    expectWholeWeights(await download());
  });

  test("waits for as long as a rate limit asks", async () => {
    onWeights((response) => response.writeHead(429, { ratelimit: '"resolvers";r=0;t=1' }).end(), 1);
    const started = performance.now();
    expectWholeWeights(await download());
    expect(performance.now() - started).toBeGreaterThan(990);
    expect(logger.info).toHaveBeenCalledWith(expect.stringContaining("holds up model.safetensors for 1 s"));
  });

  test("that is rate-limited before it starts says what to do", async () => {
    hub.intercept = (_, response) => Boolean(response.writeHead(429, { "retry-after": "55" }).end());
    await expect(download()).rejects.toThrow("Wait 55 s, or set HF_TOKEN");
  });

  test("leaves no whole-looking file when the process is killed, and resumes at the next start", async () => {
    onWeights((response) => response.write(WEIGHTS.subarray(0, 5000)), 1);
    const child = spawn(process.execPath, otherProcess, { stdio: "ignore" });
    await vi.waitUntil(() => statSync(partialBlob(), { throwIfNoEntry: false })?.size === 5000, 60_000);
    child.kill("SIGKILL");
    await once(child, "exit");
    await expectNothingServable();
    expectWholeWeights(await download());
    expect(hub.transfers("model.safetensors").at(-1)?.range).toBe("bytes=5000-");
  });

  test.each([
    ["the bytes kept so far are wrong", Buffer.alloc(1000), 0],
    ["the bytes kept so far are too many", Buffer.alloc(400_000), 0],
    ["the server ignores the range", WEIGHTS.subarray(0, 1000), 1],
  ])("starts over if %s", async (_, kept, wholeReplies) => {
    mkdirSync(dirname(partialBlob()), { recursive: true });
    writeFileSync(partialBlob(), kept);
    onWeights((response) => response.end(WEIGHTS), wholeReplies);
    expectWholeWeights(await download());
  });

  test.each([
    ["arrived damaged", Buffer.alloc(WEIGHTS.length)],
    ["more than the 300000 bytes", Buffer.alloc(WEIGHTS.length + 1)],
  ])("is refused: %s", async (message, body) => {
    onWeights((response) => response.end(body));
    await expect(download()).rejects.toThrow(message);
    await expectNothingServable();
  });

  test.runIf(existsSync("/dev/full"))("names a full disk", async () => {
    mkdirSync(dirname(partialBlob()), { recursive: true });
    symlinkSync("/dev/full", partialBlob());
    await expect(download()).rejects.toThrow(/Could not write acme\/tiny.*no space left/);
    await expectNothingServable();
  });

  test("of an update leaves the old copy in use", async () => {
    const folder = await download();
    hub.push("main", { ...FILES, "model.safetensors": "newer" });
    onWeights((response) => response.end("wrong"));
    expect(await download()).toBe(folder);
    expect(readFileSync(cached("refs", "main"), "utf8")).toBe(hub.commit);
  });
});

test("requests go through the proxy that the environment names", async () => {
  const proxy = await listenOnLoopback((_, response) => refuse(response, 502));
  const tunnels: string[] = [];
  proxy.server.on("connect", (request, socket) => {
    tunnels.push(request.url);
    socket.write("HTTP/1.1 200 OK\r\n\r\n");
    pipeline(socket, connect(Number(request.url.split(":")[1]), "127.0.0.1"), socket, () => {});
  });
  vi.stubEnv("HTTP_PROXY", proxy.url);
  expectWholeWeights(await download());
  expect(tunnels).toContain(new URL(hub.url).host);
});

describe("without the hub", () => {
  test("offline mode serves the cache and sends nothing", async () => {
    const folder = await download();
    hub.requests.length = 0;
    vi.stubEnv("HF_HUB_OFFLINE", "true");
    expect(await download()).toBe(folder);
    expect(hub.requests).toEqual([]);
  });

  test("a cached model starts although the hub never answers", async () => {
    const folder = await download();
    vi.stubEnv("HF_HUB_ETAG_TIMEOUT", "100000000");
    vi.stubEnv("HF_HUB_DOWNLOAD_TIMEOUT", "100000000");
    hub.intercept = () => true;
    expect(await download()).toBe(folder);
    expect(logger.warn).toHaveBeenCalledWith(expect.stringContaining("cached copy"));
  });

  test.each(["1", "0"])(
    "with nothing cached and HF_HUB_OFFLINE=%s, the error says how to name a folder",
    async (offline) => {
      hub.intercept = (request) => Boolean(request.destroy());
      vi.stubEnv("HF_HUB_OFFLINE", offline);
      await expect(download()).rejects.toThrow("octavo serve /path/to/model");
    },
  );

  test("a folder is served as it is", async () => {
    expect(await download({}, home)).toBe(home);
    expect(hub.requests).toEqual([]);
  });
});

describe("the token", () => {
  test("comes from the token file, or from HF_TOKEN before it", async () => {
    writeFileSync(join(home, "token"), "\uFEFFfrom-file\r\n");
    await download();
    expect(hub.requests.at(0)?.authorization).toBe("Bearer from-file");
    vi.stubEnv("HF_TOKEN", "from-variable");
    await download();
    expect(hub.requests.at(-1)?.authorization).toBe("Bearer from-variable");
  });

  test("does not follow a redirect to another host", async () => {
    vi.stubEnv("HF_TOKEN", "hf_secret");
    await download();
    const sentTo = (host: string) => new Set(hub.requests.filter((r) => r.host === host).map((r) => r.authorization));
    expect(sentTo("hub")).toEqual(new Set(["Bearer hf_secret"]));
    expect(sentTo("storage")).toEqual(new Set([undefined]));
  });
});

describe("errors", () => {
  test.each([
    ["acme/typo", {}, /acme\/typo is neither a folder here nor a model.*HF_TOKEN/],
    ["./no/such/folder", {}, /no folder \.\/no\/such\/folder/],
    ["package.json", {}, /is a file/],
    [REPO, { revision: "v9" }, /no branch, tag or commit "v9"/],
    [REPO, { revision: "../../x" }, /outside the model's folder/],
  ])("%s %o", async (model, options, message) => {
    await expect(download(options, model)).rejects.toMatchObject({
      name: "UserError",
      message: expect.stringMatching(message),
    });
  });

  test("a gated model says how to get access", async () => {
    hub.intercept = (request, response) => request.url?.includes("/resolve/") && refuse(response, 401, "GatedRepo");
    await expect(download()).rejects.toThrow(`is gated. Accept its terms at ${hub.url}/${REPO}, and set HF_TOKEN`);
  });

  test("a model with no safetensors is refused", async () => {
    hub.push("main", { "config.json": "{}", "pytorch_model.bin": "p" });
    await expect(download()).rejects.toThrow("has no model.safetensors");
  });

  test.each(["../../../escaped", "/escaped", "a\\..\\escaped"])("the index cannot name %s", async (name) => {
    hub.push("main", { "config.json": "{}", "model.safetensors.index.json": index(name), [name]: "x" });
    await expect(download()).rejects.toThrow("not a file inside its folder");
    expect(hub.transfers("escaped")).toEqual([]);
  });

  test("a hash cannot be a path", async () => {
    const tree = [{ type: "file", path: "config.json", size: 3, oid: "../../escaped" }];
    hub.intercept = (request, response) =>
      request.url?.includes("/tree/") && Boolean(response.end(JSON.stringify(tree)));
    await expect(download()).rejects.toThrow("outside the model's folder");
  });
});
