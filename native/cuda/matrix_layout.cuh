// The layouts of weights, one for each type, that every kernel reads.
//
// A matrix is cut into tiles of 16 rows. Tiles follow each other along K, so 16 whole rows are one contiguous stream.
//
// A dense tile has rows of 128 bytes, with the 16-byte chunks of row r permuted by XOR with r % 8, which is the
// swizzle that wgmma expects. A compressed tile has 128 columns. Lane l of a warp takes a part of rows l / 4 and
// l / 4 + 8 of any tile.
#pragma once

#include "core/tensor.h"
#include "cuda/numeric.cuh"
#include "cuda/ptx.cuh"

namespace octavo::cuda {

constexpr int kTileRows = kMatrixRowMultiple;
constexpr int kTileRowBytes = 128;
constexpr int kTileBytes = kTileRows * kTileRowBytes;
constexpr int kChunkBytes = 16;

// A tile of 2:4 sparse f8, as wgmma.sp takes it. Its codes are unswizzled blocks of 8 rows by 16 bytes.
struct SparseF8 {
  // Places are stored XOR this, so that zero bytes are a valid tile.
  static constexpr uint32_t kFirstTwoPlaces = 0x44444444;

  // Half h has the codes of rows 8 h on, but the places of columns 64 h on: two bits for each code.
  struct Half {
    uint32_t codes[4][kWarp];  // [column / 32][4 (row % 8) + column / 8 % 4]
    uint32_t places[kWarp];    // [4 (row % 8) + 2 (column / 32 % 2) + row / 8]
  } halves[2];
};

// A tile of E2M1 codes with an f8 scale for every 16. Lane l has columns 32 (l % 4) to 32 (l % 4) + 31. A word holds
// 8 of them, the even ones in its low half, so one mask picks out two neighbours.
struct Fp4 {
  Run<uint32_t, 4> codes[2][kWarp];  // [row / 8][lane][column / 8 % 4]
  uint32_t scales[kWarp];            // byte 2 (row / 8) + column / 16 % 2
};

// A tile of f8 codes with an f32 scale for every 32.
struct GroupedF8 {
  struct alignas(kChunkBytes) Group {
    uint8_t codes[kTileRows * kF8GroupColumns];
    Run<float, 2> scales[8];  // [row % 8][row / 8]

    // Every other four rows swap their two chunks, so that eight rows' chunks cover all the banks.
    __device__ static int offsetOf(int row, int column) {
      return row * kF8GroupColumns + (column ^ row / 4 % 2 * kChunkBytes);
    }
    template <int kWords>
    __device__ Run<uint32_t, kWords> wordsAt(int row, int column) const {
      return loadRun<kWords>(reinterpret_cast<const uint32_t*>(codes + offsetOf(row, column)));
    }
  } groups[kTileRowBytes / kF8GroupColumns];
};

template <typename Weight>
constexpr bool kCompressed = sizeof(Weight) > sizeof(bf16);
template <typename Weight>
constexpr int kTileBytesOf = kCompressed<Weight> ? sizeof(Weight) : kTileBytes;

OCTAVO_SHARED constexpr int tileBytesOf(DType dtype) {
  return dtype == DType::sparseF8    ? sizeof(SparseF8)
         : dtype == DType::fp4       ? sizeof(Fp4)
         : dtype == DType::groupedF8 ? sizeof(GroupedF8)
                                     : kTileBytes;
}

OCTAVO_SHARED inline int tilesAlongK(DType dtype, int columns) {
  return dtype == DType::bf16 ? ceilDivide(columns, kTileRowBytes / 2) : ceilDivide(columns, kTileRowBytes);
}

__device__ inline int offsetInTile(int row, int byte) { return row * kTileRowBytes + (byte ^ row % 8 * kChunkBytes); }

__device__ inline uint8_t* tileAt(const Matrix& matrix, int rowTile, int depthTile) {
  const size_t index = static_cast<size_t>(rowTile) * tilesAlongK(matrix.dtype, matrix.columns) + depthTile;
  return static_cast<uint8_t*>(matrix.data) + index * tileBytesOf(matrix.dtype);
}

// In a dense matrix.
template <typename T>
__device__ T* elementAt(const Matrix& matrix, int row, int column) {
  const int byte = column * sizeof(T);
  return reinterpret_cast<T*>(tileAt(matrix, row / kTileRows, byte / kTileRowBytes) +
                              offsetInTile(row % kTileRows, byte % kTileRowBytes));
}

}  // namespace octavo::cuda
