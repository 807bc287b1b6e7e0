import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { expectWholePage } from "../support/page.js";
import { scratchFolders } from "../support/scratch-folders.js";
import { startServer } from "../support/server.js";
import { expectSensibleAnswer, run } from "./support.js";

// buildah's chroot isolation needs no engine and no registry, but it does need root.
describe.runIf(process.getuid?.() === 0)("the CPU image", () => {
  const scratch = scratchFolders()();
  const env = { CONTAINERS_STORAGE_CONF: join(scratch, "storage.conf"), BUILDAH_ISOLATION: "chroot" };
  const buildah = (...args: string[]) => run("buildah", args, { env });
  let config: { Entrypoint: string[]; Healthcheck: { Test: string[] } };
  let container: string;

  beforeAll(async () => {
    const storage = `[storage]\ndriver = "vfs"\ngraphroot = "${scratch}/images"\nrunroot = "${scratch}/run"\n`;
    writeFileSync(env.CONTAINERS_STORAGE_CONF, storage);
    await run("test/deploy/stand-in-images.sh", [], { env });
    const standIns = ["--build-arg=BASE_IMAGE=localhost/base", "--build-arg=NODE_IMAGE=localhost/node"];
    await buildah("build", "--format=docker", "--target=cpu", "--tag=localhost/octavo", ...standIns, ".");
    config = JSON.parse(await buildah("inspect", "--type=image", "localhost/octavo")).Docker.config;
    container = (await buildah("from", "localhost/octavo")).trim();
  });

  test("is under 350 MB", async () => {
    const root = (await buildah("mount", container)).trim();
    const bytes = Number.parseInt(await run("du", ["--summarize", "--bytes", root]), 10);
    console.log(`The CPU image holds ${Math.round(bytes / 1e6)} MB.`);
    expect(bytes).toBeLessThan(350e6);
  });

  test("runs Node 24, not as root, and has no compiler", async () => {
    const facts = await buildah(
      "run",
      container,
      "sh",
      "-c",
      "id -u; node --version; command -v c++ cmake npm || true",
    );
    expect(facts).toMatch(/^10001\nv24\.\S+\n$/);
  });

  test("downloads the default model into its volume, serves it, and has a health check that tells", async () => {
    const cache = join(scratch, "cache");
    mkdirSync(cache);
    await run("chown", ["10001", cache]);
    const options = [`--volume=${cache}:/cache`];
    const certificates = process.env.NODE_EXTRA_CA_CERTS;
    if (certificates) options.push(`--volume=${certificates}:/ca.pem:ro`, "--env=NODE_EXTRA_CA_CERTS=/ca.pem");
    const [program, subcommand, ...args] = config.Entrypoint;
    expect(subcommand).toBe("serve");

    // The server's own process id is needed to signal it: buildah stands between.
    const command = ["buildah", "run", ...options, container, "sh", "-c", 'echo "pid $$"; exec "$@"', "sh", program];
    const server = await startServer(args, { command, env });
    const pid = Number(/pid (\d+)/.exec(server.log())?.[1]);
    onTestFinished(() => void (server.process.exitCode ?? process.kill(pid, "SIGKILL")));
    const checkHealth = () =>
      buildah("run", `--env=HEALTH_URL=${server.url}/health`, container, ...config.Healthcheck.Test.slice(1));

    await expectSensibleAnswer(server);
    await expectWholePage(server.url);
    expect(await run("ls", [join(cache, "hub")])).toMatch(/^models--/);
    await checkHealth();
    process.kill(pid, "SIGTERM");
    expect(await server.exited).toBe(0);
    await expect(checkHealth()).rejects.toThrow("fetch failed");
  });
});
