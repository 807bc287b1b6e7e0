import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { dirname, join } from "node:path";
import { afterEach, expect, test, vi } from "vitest";
import { availableCores } from "../../src/ranks/host.js";
import { setUpNccl } from "../../src/ranks/nccl.js";
import { scratchFolders } from "../support/scratch-folders.js";

const scratchFolder = scratchFolders();

function folderOf(files: Record<string, string>) {
  const folder = scratchFolder();
  for (const [name, content] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, name)), { recursive: true });
    writeFileSync(join(folder, name), content);
  }
  return folder;
}

afterEach(vi.unstubAllEnvs);

test.each([
  [{}, Infinity],
  [{ "cpu.max": "max 100000\n" }, Infinity],
  [{ "cpu.max": "150000 100000\n" }, 1],
  [{ "cpu.max": "20000 100000\n" }, 1],
  [{ "cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n" }, Infinity],
  [{ "cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n" }, 1],
])("the cgroup files %j allow %d cores", (files, quota) => {
  expect(availableCores(folderOf(files))).toBe(Math.min(quota, availableParallelism()));
});

test("ranks on their own cards open NCCL by name", async () => {
  vi.stubEnv("OCTAVO_NCCL_LIBRARY", undefined);
  expect((await setUpNccl([0, 1])).ranks).toEqual([{ ncclLibrary: "libnccl.so.2" }, { ncclLibrary: "libnccl.so.2" }]);
});

test("ranks on one card each get a copy of NCCL and a host of their own", async () => {
  vi.stubEnv("OCTAVO_NCCL_LIBRARY", undefined);
  vi.stubEnv("LD_LIBRARY_PATH", `${folderOf({})}:${folderOf({ "libnccl.so.2": "the library" })}`);
  vi.stubEnv("NCCL_SOCKET_IFNAME", "eth7");
  vi.stubEnv("NCCL_IB_DISABLE", undefined);
  const { ranks, removeCopies } = await setUpNccl([0, 0]);
  expect(ranks.map(({ ncclLibrary }) => readFileSync(ncclLibrary, "utf8"))).toEqual(["the library", "the library"]);
  expect(new Set(ranks.flatMap(Object.values)).size).toBe(4);
  expect(process.env).toMatchObject({ NCCL_SOCKET_IFNAME: "eth7", NCCL_IB_DISABLE: "1" });
  removeCopies();
  expect(existsSync(dirname(ranks[0].ncclLibrary))).toBe(false);
});

test("a missing NCCL is named", async () => {
  vi.stubEnv("OCTAVO_NCCL_LIBRARY", "/absent/libnccl.so");
  await expect(setUpNccl([0, 0])).rejects.toThrow("/absent/libnccl.so");
});
