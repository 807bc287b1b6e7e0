import { createHash } from "node:crypto";
import { Checkpoint, type DummySpec } from "./checkpoint.js";
import { type ByteSource, STORED_BYTES } from "./stored-tensor.js";

/** A prime above any vocabulary's size, so that no two rows of a matrix are alike. */
const PERIOD = 262_139;

/** Always the same ones. */
function randomBytes(count: number): Uint8Array {
  return createHash("shake128", { outputLength: count }).digest();
}

/** Bell-shaped with deviation 1, and always within ±3.5. */
function makeNoise(): Float32Array {
  const bytes = randomBytes(4 * PERIOD);
  const noise = new Float32Array(PERIOD);
  for (let index = 0; index < PERIOD; index++) {
    const sum = bytes[4 * index] + bytes[4 * index + 1] + bytes[4 * index + 2] + bytes[4 * index + 3];
    noise[index] = (sum - 510.5) / 147.8;
  }
  return noise;
}

/** Each cuts the low bits off FP32 values. E4M3's exponent bias is 120 below FP32's. */
const NARROWERS = {
  F32: (bits: Uint32Array) => bits,
  BF16: (bits: Uint32Array) => new Uint16Array(bits.map((x) => x >>> 16)),
  F8_E4M3: (bits: Uint32Array) => new Uint8Array(bits.map((x) => ((x >>> 31) << 7) | (((x >>> 20) & 0x7ff) - 120 * 8))),
};

/** An endless repetition of one pattern. Long reads are views of it, and copy nothing. */
class Pool implements ByteSource {
  private repeated: Uint8Array;

  constructor(private readonly pattern: Uint8Array) {
    this.repeated = pattern;
  }

  async read(position: number, scratch: Uint8Array): Promise<Uint8Array> {
    return this.view(position, scratch.length);
  }

  readSync(position: number, target: Uint8Array): void {
    target.set(this.view(position, target.length));
  }

  private view(position: number, length: number): Uint8Array {
    const start = position % this.pattern.length;
    if (start + length > this.repeated.length) {
      this.repeated = Buffer.alloc(this.pattern.length + 2 ** Math.ceil(Math.log2(length)), this.pattern);
    }
    return this.repeated.subarray(start, start + length);
  }
}

/** Makes up each tensor that is suggested. A value depends only on its tensor's name and its index, not on the rank. */
export class DummyCheckpoint extends Checkpoint {
  private readonly noise = makeNoise();
  private readonly pools = new Map<string, Pool>();

  constructor() {
    super(new Map());
  }

  override suggest(name: string, spec: DummySpec): void {
    const { dtype, shape } = spec;
    const position = createHash("sha256").update(name).digest().readUInt32LE() * STORED_BYTES[dtype];
    this.tensors.set(name, { name, dtype, shape, source: this.poolFor(spec), position });
  }

  private poolFor(spec: DummySpec): Pool {
    const key = spec.dtype === "U8" ? String(spec.choices) : `${spec.dtype} ${spec.mean} ${spec.deviation}`;
    const pool = this.pools.get(key) ?? new Pool(this.patternOf(spec));
    this.pools.set(key, pool);
    return pool;
  }

  private patternOf(spec: DummySpec): Uint8Array {
    if (spec.dtype === "U8") return randomBytes(PERIOD).map((byte) => spec.choices[byte % spec.choices.length]);
    const values = this.noise.map((noise) => spec.mean + spec.deviation * noise);
    return new Uint8Array(NARROWERS[spec.dtype](new Uint32Array(values.buffer)).buffer);
  }
}
