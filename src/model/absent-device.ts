import type { DeviceTraits, NativeDevice } from "../program/addon.js";

/** The largest step needs the most memory with 16-bit activations, which every device can run. */
const PLAIN_TRAITS = { name: "", kernels: "", fp8Activations: false, wideActivationRows: 0, graphs: false };

function refuse(): never {
  throw new Error("An absent device can hold a model, but not run it");
}

/** Takes any allocation and keeps nothing, so that a model can be built on it just to be checked or measured. */
export function absentDevice(traits: DeviceTraits = PLAIN_TRAITS): NativeDevice {
  let buffers = 0;
  return {
    traits: () => traits,
    memory: () => ({ freeBytes: Infinity, totalBytes: Infinity }),
    allocate: () => ++buffers,
    allocateMatrix: () => ++buffers,
    pin(): void {},
    upload(): void {},
    free(): void {},
    close(): void {},
    download: refuse,
    compile: refuse,
    release: refuse,
    run: refuse,
    resume: refuse,
    wait: refuse,
  };
}
