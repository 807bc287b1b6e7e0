// Stores a warp's 16 means. They pass through shared memory, which turns a lane's scattered pairs into whole lines.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/matrix_layout.cuh"

namespace octavo::cuda {

// One for each warp, in shared memory.
class RowWriter {
 public:
  // Writes the first `rows` means, times `factor`. targetOf(row) is aligned to a chunk. The whole warp must call.
  __device__ void write(auto& softmax, const RowTotals& totals, float factor, int rows, auto targetOf) {
    using T = std::remove_pointer_t<decltype(targetOf(0))>;
    constexpr int kHeadSize = sizeof softmax.sums / sizeof softmax.sums[0] * 8;
    constexpr int kLineSize = kTileRowBytes / sizeof(T);
    constexpr int kTurnSize = kHeadSize % kLineSize == 0 ? kLineSize : kHeadSize % 64 == 0 ? 64 : 32;
    constexpr int kChunks = kTurnSize * sizeof(T) / kChunkBytes, kRowsAtOnce = kWarp / kChunks;
    const int firstRow = threadIdx.x % kWarp / kChunks, chunk = threadIdx.x % kChunks;
    uint4* targets[kQueryTileRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kQueryTileRows / kRowsAtOnce; i++) {
      targets[i] = reinterpret_cast<uint4*>(targetOf(firstRow + i * kRowsAtOnce)) + chunk;
    }
#pragma unroll
    for (int turn = 0; turn < kHeadSize / kTurnSize; turn++) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        T* const line = reinterpret_cast<T*>(lines_[laneRow(half)]) - turn * kTurnSize;
        const float gain = totals[half].factor * factor;
        softmax.forEachPair(half, turn * kTurnSize, kTurnSize, [&](int dimension, float low, float high) {
          storeRun(line + dimension, Run<float, 2>{low * gain, high * gain});
        });
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kQueryTileRows / kRowsAtOnce; i++) {
        const int row = firstRow + i * kRowsAtOnce;
        const uint4 bytes = lines_[row][chunk];
        if (row < rows) targets[i][turn * kChunks] = bytes;
      }
      __syncwarp();
    }
  }

 private:
  uint4 lines_[kQueryTileRows][kTileRowBytes / kChunkBytes + 1];  // padded against bank conflicts
};

}  // namespace octavo::cuda
