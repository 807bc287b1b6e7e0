import { UserError } from "../errors.js";
import { formatBytes } from "../progress.js";

export interface Capacity {
  name: string;
  totalBytes: number;
  freeBytes: number;
  /** The share of the total that the server may use. */
  utilization: number;
}

const SHRINK =
  "a smaller model, --quantization fp8, or more GPUs with --tensor-parallel-size or --pipeline-parallel-size";

/** Refuses a model whose weights and working memory alone are too much, and says which bound it passes. */
export function requireFit(neededBytes: number, { name, totalBytes, freeBytes, utilization }: Capacity): void {
  const refuse = (reason: string, remedy: string): never => {
    throw new UserError(`The model needs ${formatBytes(neededBytes)} on ${name}, ${reason}. ${remedy} ${SHRINK}.`);
  };
  const allowedBytes = utilization * totalBytes;
  if (neededBytes > totalBytes) refuse(`which has ${formatBytes(totalBytes)}`, "Try");
  if (neededBytes > allowedBytes) {
    refuse(`and --gpu-memory-utilization ${utilization} allows ${formatBytes(allowedBytes)}`, "Raise that, or try");
  }
  if (neededBytes > freeBytes) {
    refuse(
      `which has only ${formatBytes(freeBytes)} free`,
      "Stop what else uses it, pick another with --device-ids, or try",
    );
  }
}
