import { lengthOf, type Range, span } from "../checkpoint/range.js";
import { readRectangle, STORED_BYTES, type StoredTensor, type StoredType } from "../checkpoint/stored-tensor.js";
import { inLanes } from "../lanes.js";
import type { NativeDevice } from "../program/addon.js";
import { type BufferId, DTYPE_BYTES, type DType, type PackOp, ROW_GROUP, type Tensor } from "../program/ops.js";
import { BUFFER_ALIGNMENT, denseTensor, roundUp, tensorBytes } from "../program/tensors.js";
import { badScale } from "./scales.js";
import { notTwoOfFour } from "./sparse-fp8.js";
import { planesOf, type StoredLinear } from "./stored-linear.js";

/** Large enough to hide the cost of a call, and small enough for a few to stay in the processor's cache. */
const BAND_BYTES = 16 * 2 ** 20;
/** Node's thread pool reads four while one is uploaded. */
const BANDS_IN_FLIGHT = 5;
/** Each one crosses to another thread. */
const PROGRESS_REPORTS = 500;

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

/**
 * A row that is quantised here is read whole, so that its scale does not depend on how it is split. Otherwise the
 * columns are widened to whole elements of the companion.
 */
function columnsToRead({ source, columns, target }: Transfer): Range {
  if (target.scales) return span(0, source.columns);
  const unit = source.companion?.span ?? 1;
  return { start: columns.start - (columns.start % unit), end: Math.min(roundUp(columns.end, unit), source.columns) };
}

function rowBytes(transfer: Transfer): number {
  const columns = lengthOf(columnsToRead(transfer));
  return planesOf(transfer.source).reduce(
    (sum, plane) => sum + Math.ceil(columns / plane.span) * STORED_BYTES[plane.tensor.dtype],
    0,
  );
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

/** A band's share of one stored tensor, the way round that it is stored, and its place in the staging buffer. */
interface Part {
  tensor: StoredTensor;
  rows: Range;
  columns: Range;
  staged: Tensor;
}

/** The staging buffer starts with the word in which `pack` reports faults. */
function partsOf(band: Transfer, staging: BufferId): Part[] {
  const { start, end } = columnsToRead(band);
  let offset = BUFFER_ALIGNMENT;
  return planesOf(band.source).map(({ tensor, span }, index) => {
    const elements = { start: start / span, end: Math.ceil(end / span) };
    const [rows, columns] = band.source.transposed ? [elements, band.rows] : [band.rows, elements];
    const dtype = index > 0 && band.source.compression === "fp4" ? "u8" : deviceType(tensor.dtype);
    const staged = denseTensor(staging, dtype, lengthOf(rows), lengthOf(columns), offset);
    offset += roundUp(tensorBytes(staged), BUFFER_ALIGNMENT);
    return { tensor, rows, columns, staged };
  });
}

function pack(device: NativeDevice, band: Transfer, parts: readonly Part[]): void {
  const [source, companion] = parts.map((part) => part.staged);
  const faults = band.target.matrix.dtype in DTYPE_BYTES ? undefined : denseTensor(source.buffer, "i32", 1, 1);
  const op: PackOp = {
    op: "pack",
    source,
    companion,
    faults,
    transposed: band.source.transposed ?? false,
    sourceColumn: band.columns.start - columnsToRead(band).start,
    columnCount: lengthOf(band.columns),
    ...band.target,
  };
  const program = device.compile([op], { capture: false });
  device.run(program);
  device.wait();
  device.release(program);
  if (!faults) return;
  const word = new Int32Array(1);
  device.download(faults.buffer, faults.offset, word);
  if (word[0] === 0) return;
  const { compression } = band.source;
  if (compression === "sparseF8") throw notTwoOfFour(parts[0].tensor.name);
  throw badScale(parts[1].tensor.name, compression === "fp4");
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
  const largest = sizes.reduce((most, size) => Math.max(most, size), 0) + 2 * BUFFER_ALIGNMENT;
  const staging = device.allocate(largest);
  // Memory is pinned by the page, and an array this large shares none with another rank's.
  const laneBytes = Math.max(roundUp(largest, BUFFER_ALIGNMENT), BAND_BYTES);
  const scratch = Buffer.allocUnsafeSlow(BANDS_IN_FLIGHT * laneBytes);
  device.pin(scratch);
  let [done, reported] = [0, 0];

  // Lanes take turns at the one staging buffer: nothing awaits between an upload and its pack.
  await inLanes(bands.entries(), BANDS_IN_FLIGHT, async ([at, band], lane) => {
    const parts = partsOf(band, staging);
    const contents: Uint8Array[] = [];
    for (const { tensor, rows, columns, staged } of parts) {
      contents.push(await readRectangle(tensor, rows, columns, scratch.subarray(lane * laneBytes + staged.offset)));
    }
    for (const [index, { staged }] of parts.entries()) device.upload(staging, staged.offset, contents[index]);
    pack(device, band, parts);
    done += sizes[at];
    if (done < total && done - reported < total / PROGRESS_REPORTS) return;
    reported = done;
    onProgress(done / total);
  });
  device.pin();
  device.free(staging);
}
