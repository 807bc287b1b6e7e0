import { UserError } from "../errors.js";
import type { StoredTensor, StoredType } from "./stored-tensor.js";

/** What a random tensor should look like. */
export type DummySpec = { shape: readonly number[] } & (
  | { dtype: "F32" | "BF16" | "F8_E4M3"; mean: number; deviation: number }
  | { dtype: "U8"; choices: readonly number[] }
);

const NAMES_SHOWN = 5;

export function sameShape(a: readonly number[], b: readonly number[]): boolean {
  return a.length === b.length && a.every((size, axis) => size === b[axis]);
}

export function wrongShape({ name, shape }: StoredTensor<string>, wanted: readonly (readonly number[])[]): UserError {
  const choices = wanted.map((choice) => `[${choice.join(", ")}]`).join(" or ");
  return new UserError(`Tensor ${name} has shape [${shape.join(", ")}], but config.json calls for ${choices}`);
}

/** A model's tensors by name, with an account of which have been used. */
export class Checkpoint {
  private readonly used = new Set<StoredTensor<string>>();

  constructor(protected readonly tensors: Map<string, StoredTensor<string>>) {}

  /** Readers describe a tensor here before they ask for it. Only a dummy checkpoint listens. */
  suggest(_name: string, _spec: DummySpec): void {}

  close(): void {}

  has(name: string): boolean {
    return this.tensors.has(name);
  }

  list(): StoredTensor<string>[] {
    return [...this.tensors.values()];
  }

  /** Does not count as a use. */
  peek(name: string): StoredTensor<string> | undefined {
    return this.tensors.get(name);
  }

  /** Without `shape`, the caller checks it. */
  take<Type extends StoredType>(name: string, dtypes: readonly Type[], shape?: readonly number[]): StoredTensor<Type> {
    const tensor = this.tensors.get(name);
    if (!tensor) throw new UserError(`The checkpoint lacks tensor ${name}`);
    if (!dtypes.includes(tensor.dtype as Type)) {
      throw new UserError(`Tensor ${name} has type ${tensor.dtype}, but must be one of ${dtypes.join(", ")}`);
    }
    if (shape && !sameShape(shape, tensor.shape)) throw wrongShape(tensor, [shape]);
    this.used.add(tensor);
    return tensor as StoredTensor<Type>;
  }

  /** A tensor that nothing has read means that the model would not compute what its makers did. */
  refuseUnused(skipped: readonly RegExp[]): void {
    const unused = this.list()
      .filter((tensor) => !this.used.has(tensor) && !skipped.some((pattern) => pattern.test(tensor.name)))
      .map((tensor) => tensor.name);
    if (unused.length === 0) return;
    const rest = unused.length > NAMES_SHOWN ? ` and ${unused.length - NAMES_SHOWN} more` : "";
    const names = unused.slice(0, NAMES_SHOWN).join(", ");
    throw new UserError(`The checkpoint has tensors that config.json does not account for: ${names}${rest}`);
  }
}
