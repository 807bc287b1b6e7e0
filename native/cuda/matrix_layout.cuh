// The one layout of weights that every kernel reads.
//
// A tile is 16 rows of 128 bytes, with the 16-byte chunks of row r permuted by XOR with r % 8, which is the
// swizzle that wgmma expects. Tiles follow each other along K, so 16 whole rows are one contiguous stream.
#pragma once

#include "core/tensor.h"

namespace octavo::cuda {

constexpr int kTileRows = kMatrixRowMultiple;
constexpr int kTileRowBytes = 128;
constexpr int kTileBytes = kTileRows * kTileRowBytes;
constexpr int kChunkBytes = 16;

OCTAVO_SHARED inline int tilesAlongK(DType dtype, int columns) {
  return ceilDivide(columns * bytesOf(dtype), kTileRowBytes);
}

__device__ inline int offsetInTile(int row, int byte) { return row * kTileRowBytes + (byte ^ row % 8 * kChunkBytes); }

__device__ inline uint8_t* tileAt(const Matrix& matrix, int rowTile, int depthTile) {
  const size_t index = static_cast<size_t>(rowTile) * tilesAlongK(matrix.dtype, matrix.columns) + depthTile;
  return static_cast<uint8_t*>(matrix.data) + index * kTileBytes;
}

template <typename T>
__device__ T* elementAt(const Matrix& matrix, int row, int column) {
  const int byte = column * sizeof(T);
  return reinterpret_cast<T*>(tileAt(matrix, row / kTileRows, byte / kTileRowBytes) +
                              offsetInTile(row % kTileRows, byte % kTileRowBytes));
}

}  // namespace octavo::cuda
