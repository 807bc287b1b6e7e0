import { spawn } from "node:child_process";
import { once } from "node:events";
import { availableParallelism } from "node:os";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { UserError } from "../errors.js";

export const SOURCE_FOLDER = fileURLToPath(new URL("../../native", import.meta.url));
const TOOLS_HINT =
  "On Debian or Ubuntu, `apt-get install cmake g++ make` installs what the addon needs; " +
  "on Fedora, `dnf install cmake gcc-c++ make`.";

type Report = (line: string) => void;

/** Runs CMake, reporting only the files that it compiles, so that a build with nothing to do is silent. */
async function cmake(args: string[], report: Report): Promise<void> {
  const child = spawn("cmake", args, {
    stdio: ["ignore", "pipe", "pipe"],
    env: { CMAKE_BUILD_PARALLEL_LEVEL: String(availableParallelism()), ...process.env },
  });
  const lines: string[] = [];
  for (const input of [child.stdout, child.stderr]) {
    createInterface({ input }).on("line", (line) => {
      lines.push(line);
      if (/\] (Building|Linking) /.test(line)) report(line);
    });
  }
  const [status] = await once(child, "close").catch((error: Error) => {
    throw new UserError(`Building Octavo's addon needs CMake, which did not start (${error.message}). ${TOOLS_HINT}`);
  });
  if (status === 0) return;
  const output = lines.join("\n");
  throw new UserError(
    /CMAKE_(CXX_COMPILER|C_COMPILER|MAKE_PROGRAM)/.test(output)
      ? `Building Octavo's addon needs a C++ compiler and make, and CMake did not find them. ${TOOLS_HINT}`
      : `Octavo's addon did not build:\n${output}`,
  );
}

/** Builds `folder`/octavo.node, with CUDA if CMake finds nvcc. Only what has changed is compiled again. */
export async function buildAddon(folder: string, report: Report): Promise<void> {
  await cmake(["-S", SOURCE_FOLDER, "-B", folder], report);
  await cmake(["--build", folder], report);
}
