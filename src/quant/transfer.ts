import { lengthOf, type Range, span } from "../checkpoint/range.js";
import { readRectangle, STORED_BYTES, type StoredType } from "../checkpoint/stored-tensor.js";
import type { NativeDevice } from "../program/addon.js";
import { type BufferId, type DType, type PackOp, ROW_GROUP } from "../program/ops.js";
import { denseTensor } from "../program/tensors.js";
import type { StoredLinear } from "./reader.js";

/** Large enough to hide the cost of a call, and small enough for a few to stay in the processor's cache. */
const BAND_BYTES = 16 * 2 ** 20;
/** Node's thread pool reads four while one is uploaded. */
const BANDS_IN_FLIGHT = 5;

/** A rectangle of a stored linear, bound for a matrix. */
export interface Transfer {
  source: StoredLinear;
  rows: Range;
  columns: Range;
  target: Pick<PackOp, "matrix" | "row" | "groupSpacing" | "column" | "scales">;
}

export function deviceType(stored: StoredType): DType {
  return stored === "F8_E4M3" ? "f8" : (stored.toLowerCase() as DType);
}

/** A row that is quantised here is read whole, so that its scale does not depend on how it is split. */
function columnsToRead({ source, columns, target }: Transfer): Range {
  return target.scales ? span(0, source.columns) : columns;
}

function rowBytes(transfer: Transfer): number {
  return lengthOf(columnsToRead(transfer)) * STORED_BYTES[transfer.source.weight.dtype];
}

function cutIntoBands(transfer: Transfer): Transfer[] {
  const { rows, target } = transfer;
  const groups = Math.max(1, Math.floor(BAND_BYTES / (ROW_GROUP * rowBytes(transfer))));
  const height = groups * ROW_GROUP;
  return Array.from({ length: Math.ceil(lengthOf(rows) / height) }, (_, band) => ({
    ...transfer,
    rows: { start: rows.start + band * height, end: Math.min(rows.start + (band + 1) * height, rows.end) },
    target: { ...target, row: target.row + band * groups * target.groupSpacing },
  }));
}

/** The band's rows and columns, the way round that they are stored. */
function storedRectangle(band: Transfer): [Range, Range] {
  return band.source.transposed ? [columnsToRead(band), band.rows] : [band.rows, columnsToRead(band)];
}

function pack(device: NativeDevice, band: Transfer, staging: BufferId): void {
  const [rows, columns] = storedRectangle(band).map(lengthOf);
  const op: PackOp = {
    op: "pack",
    source: denseTensor(staging, deviceType(band.source.weight.dtype), rows, columns),
    transposed: band.source.transposed ?? false,
    sourceColumn: band.columns.start - columnsToRead(band).start,
    columnCount: lengthOf(band.columns),
    ...band.target,
  };
  const program = device.compile([op], { capture: false });
  device.run(program);
  device.wait();
  device.release(program);
}

/** Moves weights from the checkpoint to the device a band at a time, so that host memory does not grow with the model. */
export async function runTransfers(
  device: NativeDevice,
  transfers: readonly Transfer[],
  onProgress: (fraction: number) => void,
): Promise<void> {
  const bands = transfers.flatMap(cutIntoBands);
  const sizes = bands.map((band) => lengthOf(band.rows) * rowBytes(band));
  const total = sizes.reduce((sum, size) => sum + size, 0);
  const largest = sizes.reduce((most, size) => Math.max(most, size), 0);
  const staging = device.allocate(largest);
  let done = 0;

  // Lanes take turns at the one staging buffer: nothing awaits between an upload and its pack.
  const lane = async (): Promise<void> => {
    const scratch = Buffer.allocUnsafeSlow(largest);
    try {
      for (let band = bands.shift(); band; band = bands.shift()) {
        const bytes = await readRectangle(band.source.weight, ...storedRectangle(band), scratch);
        device.upload(staging, 0, bytes);
        pack(device, band, staging);
        done += bytes.length;
        onProgress(done / total);
      }
    } finally {
      bands.length = 0;
    }
  };
  // After a failure, the other lanes must finish their reads before the files are closed.
  const outcomes = await Promise.allSettled(Array.from({ length: BANDS_IN_FLIGHT }, lane));
  for (const outcome of outcomes) if (outcome.status === "rejected") throw outcome.reason;
  device.free(staging);
}
