// How the copy engine sees a stage's weights: one depth tile of some neighbouring row tiles.
#pragma once

#include "cuda/matrix_layout.cuh"
#include "cuda/tensor_map.h"

namespace octavo::cuda {

// A box is at most kTileBytes wide, so larger tiles come as all their first halves, then all their second halves.
OCTAVO_SHARED constexpr int boxesOf(int tileBytes) { return ceilDivide(tileBytes, kTileBytes); }

// Tiles are stored swizzled, so they are copied as they are, in the widest elements that a box allows.
inline CUtensorMap mapWeights(const Matrix& weight, size_t rowTiles) {
  const int tileBytes = tileBytesOf(weight.dtype);
  const size_t streamBytes = size_t(tilesAlongK(weight.dtype, weight.columns)) * tileBytes;
  return makeTensorMap(weight.data, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                       {streamBytes / sizeof(uint64_t), size_t(weight.rows / kTileRows)}, streamBytes,
                       {tileBytes / boxesOf(tileBytes) / sizeof(uint64_t), rowTiles}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace octavo::cuda
