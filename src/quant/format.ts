import type { Checkpoint } from "../checkpoint/checkpoint.js";
import type { LinearShape, StoredLinear } from "./stored-linear.js";

/** One way to store a linear's weights. */
export interface Encoding {
  description: string;
  /** Undefined if the module's tensors are not of this kind. */
  read(checkpoint: Checkpoint, module: string, shape: LinearShape): StoredLinear | undefined;
  /** Describes dummy tensors, sized to keep a unit input at unit size. */
  suggest(checkpoint: Checkpoint, module: string, shape: LinearShape): void;
}

/** What config.json declares. Which encoding a given module has, if any, follows from its tensors alone. */
export interface Format {
  description: string;
  /** Whether the config declares any quantisation. Dummy weights then have the first encoding. */
  quantized: boolean;
  encodings: readonly Encoding[];
}

export function formatOf(...encodings: Encoding[]): Format {
  return { description: encodings.map((encoding) => encoding.description).join("; "), quantized: true, encodings };
}
