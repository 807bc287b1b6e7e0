import type { StoredTensor } from "../checkpoint/stored-tensor.js";
import { type CompressedType, type InputQuantization, SCALE_COLUMNS } from "../program/ops.js";

/** A linear's shape. GPT-2 stores its matrices transposed, as [columns, rows]. */
export interface LinearShape {
  rows: number;
  columns: number;
  transposed?: boolean;
}

/** The weights that share a scale. Infinity stands for a whole side of the matrix. */
export interface Tile {
  rows: number;
  columns: number;
}

export interface Scales {
  tile: Tile;
  /** A row-major grid, with one scale for each tile. */
  values: Float32Array;
}

/** One of the tensors that hold a matrix, with a row for each of its rows. */
export interface Plane {
  tensor: StoredTensor;
  /** How many of the matrix's columns one element stands for. */
  span: number;
}

/** One module of the checkpoint, checked against its shape. The weight itself has not been read. */
export interface StoredLinear extends LinearShape {
  weight: StoredTensor;
  /** Weights are code · scale. Present exactly when they are quantised. */
  scales?: Scales;
  /** How the checkpoint's makers quantise the input, if by more than each token's own scale. */
  input?: InputQuantization;
  compression?: CompressedType;
  /** Group scales, which multiply too, or the bitmask of a 2:4 matrix. */
  companion?: Plane;
  bias?: Float32Array;
}

export function storedShape({ rows, columns, transposed }: LinearShape): number[] {
  return transposed ? [columns, rows] : [rows, columns];
}

/** Scales are stored the same way round as their weights. */
export function scaleGrid(tile: Tile, shape: LinearShape): LinearShape {
  const count = (length: number, edge: number): number => Math.max(1, Math.ceil(length / edge));
  return {
    rows: count(shape.rows, tile.rows),
    columns: count(shape.columns, tile.columns),
    transposed: shape.transposed,
  };
}

export function planesOf({ weight, compression, companion }: StoredLinear): Plane[] {
  if (!companion) return [{ tensor: weight, span: 1 }];
  return [{ tensor: weight, span: compression === "groupedF8" ? 1 : 2 }, companion];
}

/** Whether the back ends can multiply the weights as they are stored. */
export function hasKernels({ scales, compression }: StoredLinear): boolean {
  if (!scales) return !compression;
  return scales.tile.columns === Infinity || scales.tile.columns % SCALE_COLUMNS === 0;
}
