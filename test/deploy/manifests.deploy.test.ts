import { existsSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { parseAllDocuments } from "yaml";
import { serveCommand } from "../../src/cli/serve-flags.js";
import { run } from "./support.js";

const CHART = "deploy/helm/octavo";

/** What `octavo serve` makes of a container's arguments. */
async function parseFlags(args: string[]) {
  let parsed: object | undefined;
  const command = serveCommand(async (flags) => {
    parsed = flags;
  });
  await command.exitOverride().parseAsync(args, { from: "user" });
  return parsed;
}

describe("compose", () => {
  async function services(files: string[], env = {}) {
    const args = [...files.flatMap((file) => ["--file", `deploy/${file}`]), "config", "--format", "json"];
    return JSON.parse(await run("docker-compose", args, { env: { MODEL: "", OCTAVO_ARGS: "", ...env } })).services;
  }

  test("asks for the cards, and passes on the model and its options", async () => {
    const { octavo } = await services(["compose.yaml"], { MODEL: "a/b", OCTAVO_ARGS: "--max-model-len 4k" });
    expect(octavo.deploy.resources.reservations.devices[0].capabilities).toEqual(["gpu"]);
    expect(await parseFlags(octavo.command)).toMatchObject({ model: "a/b", maxModelLen: 4000 });
  });

  test("needs no card with the CPU file", async () => {
    const { octavo } = await services(["compose.yaml", "compose.cpu.yaml"]);
    expect(octavo.build.target).toBe("cpu");
    expect(JSON.stringify(octavo)).not.toContain("nvidia");
    expect(octavo.command ?? []).toEqual([]);
  });

  test("mounts files that exist, and publishes on loopback only", async () => {
    const all = Object.values<{ volumes; ports }>(await services(["compose.yaml"]));
    const binds = all.flatMap(({ volumes }) => volumes).filter(({ type }) => type === "bind");
    expect(binds.map(({ source }) => existsSync(source))).toEqual([true, true, true, true]);
    expect(new Set(all.flatMap(({ ports }) => ports.map((port) => port.host_ip)))).toEqual(new Set(["127.0.0.1"]));
  });
});

describe("the Helm chart", () => {
  async function render(values: object) {
    const set = Object.entries(values).map(([key, value]) => `--set-json=${key}=${JSON.stringify(value)}`);
    await run("helm", ["lint", "--strict", CHART, ...set]);
    const documents = parseAllDocuments(await run("helm", ["template", "chat", CHART, "--namespace=llm", ...set]));
    const objects = Object.fromEntries(documents.map((document) => [document.get("kind"), document.toJS()]));
    const pod = objects.Deployment?.spec.template.spec;
    return { objects, pod, container: pod?.containers[0] };
  }

  test("gives a pod as many ranks as cards, and time to drain", async () => {
    const values = {
      model: "a/b",
      gpus: 4,
      shutdownTimeoutSeconds: 100,
      args: ["--max-num-seqs", 64],
      secretName: "keys",
    };
    const { objects, pod, container } = await render(values);
    expect(Object.keys(objects).sort()).toEqual(["Deployment", "Service"]);
    expect(container.resources.limits).toEqual({ "nvidia.com/gpu": 4 });
    expect(container.envFrom).toEqual([{ secretRef: { name: "keys" } }]);
    const flags = { model: "a/b", device: "cuda", tensorParallelSize: 4, shutdownTimeout: 100, maxNumSeqs: 64 };
    expect(await parseFlags(container.args)).toMatchObject(flags);
    expect(pod.terminationGracePeriodSeconds).toBeGreaterThan(container.lifecycle.preStop.sleep.seconds + 100);
    for (const probe of ["startup", "readiness", "liveness"])
      expect(container[`${probe}Probe`].httpGet.path).toBe("/health");
    expect(objects.Deployment.spec.template.metadata.labels).toMatchObject(objects.Service.spec.selector);
  });

  test("serves on the CPU with no cards", async () => {
    const { container } = await render({ gpus: 0 });
    expect(JSON.stringify(container.resources)).not.toContain("nvidia");
    expect(await parseFlags(container.args)).toMatchObject({ device: "cpu" });
  });

  test("leaves the replica count to KEDA, which reads this release's queue", async () => {
    const { objects } = await render({
      serviceMonitor: { enabled: true, labels: { release: "monitoring" } },
      keda: { enabled: true, prometheusUrl: "http://prometheus:9090" },
    });
    const { Deployment, Service, ServiceMonitor, ScaledObject } = objects;
    expect(Deployment.spec).not.toHaveProperty("replicas");
    expect(ServiceMonitor.metadata.labels.release).toBe("monitoring");
    expect(Service.metadata.labels).toMatchObject(ServiceMonitor.spec.selector.matchLabels);
    expect(ScaledObject.spec.scaleTargetRef.name).toBe(Deployment.metadata.name);
    expect(ScaledObject.spec.triggers[0].metadata).toMatchObject({
      query: `sum(vllm:num_requests_waiting{namespace="llm",service="${Service.metadata.name}"})`,
      threshold: "5",
    });
  });

  test("makes a LeaderWorkerSet of several nodes, whose leader alone takes requests", async () => {
    const keda = { enabled: true, prometheusUrl: "http://prometheus:9090" };
    const strategy = { rollingUpdate: { maxSurge: 1 } };
    const { objects } = await render({ model: "a/b", gpus: 8, nodes: 2, secretName: "keys", keda, strategy });
    const { LeaderWorkerSet: set, NetworkPolicy, Service, ScaledObject } = objects;
    const { size, leaderTemplate: leader, workerTemplate: worker } = set.spec.leaderWorkerTemplate;
    expect([objects.Deployment, size]).toEqual([undefined, 2]);
    expect(set.metadata.name).not.toBe(Service.metadata.name);
    expect(set.spec.rolloutStrategy.rollingUpdateConfiguration).toEqual({ maxSurge: 1 });
    expect(ScaledObject.spec.scaleTargetRef).toMatchObject({ kind: set.kind, name: set.metadata.name });

    const variables = { POD_IP: "10.0.0.7", LWS_LEADER_ADDRESS: "chat-0.chat", LWS_WORKER_INDEX: "1" };
    const flagsOf = ({ spec }) =>
      parseFlags(spec.containers[0].args.map((word) => word.replace(/\$\((\w+)\)/, (_, name) => variables[name])));
    const both = { model: "a/b", nnodes: 2, tensorParallelSize: 8, pipelineParallelSize: 2 };
    expect(await flagsOf(leader)).toMatchObject({ ...both, nodeRank: 0, headless: false, masterAddr: "10.0.0.7" });
    expect(await flagsOf(worker)).toMatchObject({ ...both, nodeRank: 1, headless: true, masterAddr: "chat-0.chat" });

    expect(leader.metadata.labels).toMatchObject(Service.spec.selector);
    expect(worker.metadata.labels).not.toMatchObject(Service.spec.selector);
    expect([leader, worker].map(({ spec }) => "readinessProbe" in spec.containers[0])).toEqual([true, false]);
    for (const { metadata, spec } of [leader, worker]) {
      expect(metadata.labels).toMatchObject(NetworkPolicy.spec.podSelector.matchLabels);
      expect(metadata.labels).toMatchObject(NetworkPolicy.spec.ingress[1].from[0].podSelector.matchLabels);
      expect(spec.containers[0].resources.limits).toEqual({ "nvidia.com/gpu": 8 });
      expect(spec.containers[0].env).toEqual([
        { name: "OCTAVO_NODE_SECRET", valueFrom: { secretKeyRef: { name: "keys", key: "OCTAVO_NODE_SECRET" } } },
        { name: "POD_IP", valueFrom: { fieldRef: { fieldPath: "status.podIP" } } },
      ]);
    }
  });

  test("says what several nodes lack", async () => {
    await expect(render({ nodes: 2 })).rejects.toThrow("OCTAVO_NODE_SECRET");
  });

  test("says what KEDA lacks", async () => {
    await expect(render({ keda: { enabled: true } })).rejects.toThrow("keda.prometheusUrl");
  });
});
