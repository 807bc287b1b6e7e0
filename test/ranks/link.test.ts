/** Who may join, on loopback. */

import { execFileSync, spawnSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createSecureServer } from "node:http2";
import { connect } from "node:net";
import { join } from "node:path";
import { connect as connectTls } from "node:tls";
import type { Logger } from "pino";
import { expect, onTestFinished, test, vi } from "vitest";
import { formGroups } from "../../src/ranks/groups.js";
import { Nodes } from "../../src/ranks/nodes/nodes.js";
import type { NodeSettings } from "../../src/ranks/nodes/protocol.js";
import { clientTls } from "../../src/ranks/nodes/tls.js";
import type { Placement } from "../../src/ranks/placement.js";
import type { RankWorkers } from "../../src/ranks/rank-workers.js";
import { scratchFolder } from "../e2e/helpers.js";
import { freePort } from "../support/loopback.js";
import { SECRET } from "./support.js";

async function rendezvous(count: number) {
  const port = await freePort();
  const warnings: string[] = [];
  const logger = { info() {}, warn: (text: string) => warnings.push(text) } as unknown as Logger;
  const start = (node: number, changes: Partial<NodeSettings> = {}) => {
    const settings = { count, node, address: "127.0.0.1", port, secret: SECRET, joinTimeoutSeconds: 100, ...changes };
    const nodes = new Nodes(settings, logger);
    onTestFinished(() => nodes.close());
    return nodes;
  };
  return { port, warnings, start };
}

const failureOf = async (nodes: Nodes) => (await once(nodes, "failed"))[0].message;

test("those who do not belong are turned away, the rest still meet, and then the port closes", async () => {
  const { port, warnings, start } = await rendezvous(3);
  const [hub, first] = [start(0), start(1)];
  expect(await failureOf(start(2, { secret: "x".repeat(32) }))).toMatch(/not a node 0 with this node's OCTAVO_NODE/);
  expect(await failureOf(start(2, { count: 4 }))).toMatch(/refused this node: it has --nnodes 3/);
  const keyless = connectTls({ port, host: "127.0.0.1", rejectUnauthorized: false });
  await expect(once(keyless, "secureConnect")).rejects.toThrow();
  expect(warnings).toEqual([expect.stringContaining("Refused a connection from 127.0.0.1")]);

  const twin = start(1);
  const refused = await Promise.race([first, twin].map(async (nodes) => ({ nodes, why: await failureOf(nodes) })));
  expect(refused.why).toMatch(/another node has joined with --node-rank 1/);
  const members = [hub, refused.nodes === twin ? first : twin, start(2)];
  const long = "x".repeat(300_000);
  for (const values of await Promise.all(members.map((nodes, node) => nodes.share([node, long])))) {
    expect(values).toEqual([0, 1, 2].map((node) => [node, long]));
  }
  await expect(once(connect(port, "127.0.0.1"), "connect")).rejects.toThrow("ECONNREFUSED");

  members[2].fail("it broke", 5);
  expect(await Promise.all(members.slice(0, 2).map(failureOf))).toEqual(["it broke", "it broke"]);
});

test.each([
  [0, /Node 1 did not join/],
  [1, /Node 0 did not answer.*ECONNREFUSED/],
])("node %i does not wait for ever", async (node, message) => {
  expect(await failureOf((await rendezvous(2)).start(node, { joinTimeoutSeconds: 0.1 }))).toMatch(message);
});

test.skipIf(spawnSync("openssl", ["version"]).status !== 0)("a trusted certificate is no secret", async () => {
  const cwd = scratchFolder();
  const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test";
  execFileSync("openssl", [...request.split(" "), "-addext", "subjectAltName=IP:127.0.0.1"], { cwd, stdio: "ignore" });
  const [key, cert] = ["key", "cert"].map((name) => readFileSync(join(cwd, name)));
  const port = await freePort();
  const impostor = createSecureServer({ key, cert }).listen(port, "127.0.0.1");
  onTestFinished(() => void impostor.close());
  const socket = connectTls({ ...clientTls(SECRET), port, host: "127.0.0.1", ca: cert });
  await expect(once(socket, "secureConnect")).rejects.toThrow("a certificate instead of the secret");
});

test("CUDA ranks get node 0's NCCL id for each of their groups", async () => {
  for (const name of ["SOCKET_IFNAME", "IB_DISABLE", "RUNTIME_CONNECT", "HOSTID"])
    vi.stubEnv(`NCCL_${name}`, undefined);
  onTestFinished(() => void vi.unstubAllEnvs());
  const { start } = await rendezvous(2);
  const form = (node: number) => {
    let made = 10 * node;
    const ranks = {
      members: [2 * node, 2 * node + 1],
      call: async () => Uint8Array.of(made++),
    } as unknown as RankWorkers;
    const placement = { kind: "cuda", cards: [0, 1] } as Placement;
    return formGroups(ranks, { tensorRanks: 2, stages: 2, nodes: 2 }, placement, start(node));
  };
  const groups = (await Promise.all([0, 1].map(form))).flatMap(({ ranks }) => ranks.map((rank) => rank.groups));
  expect(groups.map((own) => `${own?.tensor?.ncclId}:${own?.tensor?.rank}`)).toEqual(["0:0", "0:1", "3:0", "3:1"]);
  expect(groups.map((own) => `${own?.pipeline?.ncclId}:${own?.pipeline?.rank}`)).toEqual(["1:1", "2:1", "1:0", "2:0"]);
  expect(process.env.NCCL_SOCKET_IFNAME).toBe("lo");
});
