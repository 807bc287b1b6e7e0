import type { DeviceTraits, NativeDevice } from "../program/addon.js";

function refuse(): never {
  throw new Error("An absent device can hold a model, but not run it");
}

/** Takes any allocation and keeps nothing, so that a model can be built on it just to be checked or measured. */
export function absentDevice(traits: DeviceTraits): NativeDevice {
  let buffers = 0;
  return {
    traits: () => traits,
    memory: () => ({ freeBytes: Infinity, totalBytes: Infinity }),
    allocate: () => ++buffers,
    allocateMatrix: () => ++buffers,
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
