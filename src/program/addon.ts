import { createRequire } from "node:module";
import { fileURLToPath } from "node:url";
import type { BufferId, GroupName, MatrixType, Op } from "./ops.js";
import type { StepLimits } from "./step-layout.js";

export interface CudaCard {
  name: string;
  /** Compute capability times ten: 90 for Hopper. */
  capability: number;
  memoryBytes: number;
}

export interface CudaProbe {
  cards: CudaCard[];
  /** Why there are no cards. */
  reason?: string;
}

/** The ranks that a device runs collectives with. */
export interface Group {
  rank: number;
  size: number;
  /** CPU: a view of `groupStateBytes` zeroed bytes that all ranks share. */
  state?: Uint8Array;
  /** CPU, in place of `state`: a socket to each other rank, which the caller closes. `send` needs these. */
  sockets?: Int32Array;
  /** CUDA: the same `createNcclId()` on every rank. */
  ncclId?: Uint8Array;
}

export interface DeviceOptions {
  kind: "cpu" | "cuda";
  limits: StepLimits;
  /** CUDA: which card. */
  index?: number;
  /** CPU: the pool's size, the calling thread included. */
  threads?: number;
  /** Kernels other than the best for this machine: `avx2` or `portable` on CPU, `generic` on CUDA. */
  kernels?: string;
  /** CUDA: give each row the same bits whatever else is in its step, as the CPU always does. */
  deterministic?: boolean;
  /** A group of one may be left out. Opening may wait until every rank has joined. */
  groups?: Partial<Record<GroupName, Group>>;
  /** CUDA: the name or path of the NCCL library to open. */
  ncclLibrary?: string;
  /** CUDA: the host that this rank claims to be on. NCCL accepts ranks on one card only from different hosts. */
  ncclHostId?: string;
  /** Shared memory. Once word 0 is not zero, a call that waits for other ranks gives up and throws. */
  abort?: Int32Array;
}

export interface DeviceTraits {
  name: string;
  kernels: string;
  /** Whether linears may quantise their input, and ops may write f8 activations. */
  fp8Activations: boolean;
  /** Up to this many rows, a linear is faster when it does not quantise its input. */
  wideActivationRows: number;
  /** Whether `compile` can capture a program. */
  graphs: boolean;
}

export interface CompileOptions {
  /**
   * Replay the program as a graph. Every op then costs its tensors' full rows whatever is live, and the
   * program accepts only steps in which each sequence has at most GRAPH_SEQUENCE_ROWS rows.
   */
  capture: boolean;
}

export type ProgramId = number;

/** One rank's device. Every method throws an ordinary Error that names the cause. */
export interface NativeDevice {
  traits(): DeviceTraits;
  /** CUDA: the card's memory. CPU: the machine's. */
  memory(): { freeBytes: number; totalBytes: number };
  /** Zeroed and aligned to 256 bytes. On CPU, pages cost nothing until they are touched. */
  allocate(bytes: number): BufferId;
  allocateMatrix(dtype: MatrixType, rows: number, columns: number): BufferId;
  /** Programs that use the buffer can no longer run. */
  free(buffer: BufferId): void;
  /** Makes uploads from one array quicker, until the next call. */
  pin(array?: ArrayBufferView): void;
  /** Copies happen after all work so far, and are complete on return. */
  upload(buffer: BufferId, offset: number, source: ArrayBufferView): void;
  download(buffer: BufferId, offset: number, target: ArrayBufferView): void;
  /** Checks the ops, and reserves all the scratch memory that running them needs. */
  compile(ops: readonly Op[], options: CompileOptions): ProgramId;
  release(program: ProgramId): void;
  /** Copies the step and starts it, with at most `limits.inFlight` not yet waited for. `pack` ops need no step. */
  run(program: ProgramId, step?: Int32Array): void;
  /**
   * A step with late words stops before its program's first sample op, and no other can start. This gives it those
   * words and runs the rest. So a mask, which needs the previous step's token, is computed during the forward pass.
   */
  resume(lateWords: Int32Array): void;
  /** Waits for the oldest step, copies out its results, and returns the milliseconds that the device spent on it. */
  wait(results?: Int32Array): number;
  close(): void;
}

export interface Addon {
  Device: new (options: DeviceOptions) => NativeDevice;
  groupStateBytes: number;
  probeCuda(): CudaProbe;
  createNcclId(library: string): Uint8Array;
  /** The descriptors of two connected sockets. */
  createSocketPair(): Int32Array;
  /** Ends the process at once. `process.exit` would wait for a worker that is stuck in a native call. */
  exitProcess(code: number): never;
}

/** OCTAVO_ADDON is the absolute path of another build, such as one with sanitizers. */
export function addonPath(): string {
  return process.env.OCTAVO_ADDON ?? fileURLToPath(new URL("../../build/octavo.node", import.meta.url));
}

export function loadAddon(): Addon {
  return createRequire(import.meta.url)(addonPath());
}
