// One warp's view of a weight tile, as bf16 operands of mma.sync.
#pragma once

#include "core/ops/linear.h"
#include "cuda/matrix_layout.cuh"
#include "cuda/numeric.cuh"
#include "cuda/ptx.cuh"

namespace octavo::cuda {

// A dot product may visit K in any order. So lane l takes the (l % 4)th quarter of rows l / 4 and l / 4 + 8,
// and meets the same kLaneColumns consecutive inputs of token l / 4: both load in whole chunks.
template <typename Weight>
struct WeightTile {
  static constexpr int kColumns = kTileRowBytes / sizeof(Weight);
  static constexpr int kLaneColumns = kColumns / 4;
  static constexpr int kSteps = kLaneColumns / 4;
  static constexpr bool kWidened = sizeof(Weight) == 1;

  Run<uint32_t, 4> chunks[2][2];  // [row half][chunk]

  __device__ void load(const uint8_t* tile) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int offset = offsetInTile(lane / 4 + i / 2 * 8, (lane % 4 * 2 + i % 2) * kChunkBytes);
      chunks[i / 2][i % 2] = loadRun<4>(reinterpret_cast<const uint32_t*>(tile + offset));
    }
  }

  // The operand for the lane's inputs 4 step to 4 step + 3. Widened weights are shrunk: see widenPair.
  __device__ void operand(int step, uint32_t (&a)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if constexpr (kWidened) {
        const uint32_t codes = chunks[half][step / 4][step % 4];
        a[half] = widenPair<0, 1>(codes);
        a[half + 2] = widenPair<2, 3>(codes);
      } else {
        a[half] = chunks[half][step / 2][step % 2 * 2];
        a[half + 2] = chunks[half][step / 2][step % 2 * 2 + 1];
      }
    }
  }
};

// The block scales of a tile's first and last 8 rows.
__device__ inline float2 blockScalesOf(const LinearOp& op, int rowTile, int depthTile) {
  const Tensor& scales = op.scales.values;
  return {scales.row<float>(2 * rowTile)[depthTile], scales.row<float>(2 * rowTile + 1)[depthTile]};
}

__device__ inline void addScaled(float (&sums)[4], const float (&part)[4], float2 scales) {
#pragma unroll
  for (int i = 0; i < 4; i++) sums[i] = fmaf(part[i], i < 2 ? scales.x : scales.y, sums[i]);
}

}  // namespace octavo::cuda
