import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll } from "vitest";

/** Gives a function that makes empty folders, all removed once the file's tests have run. */
export function scratchFolders() {
  const roots: string[] = [];
  afterAll(() => {
    for (const root of roots) rmSync(root, { recursive: true });
  });
  return () => {
    roots.push(mkdtempSync(join(tmpdir(), "octavo-")));
    return roots[roots.length - 1];
  };
}
