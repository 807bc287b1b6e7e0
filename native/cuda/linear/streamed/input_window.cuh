#pragma once

#include "core/ops/linear.h"
#include "cuda/linear/streamed/parameters.cuh"

namespace octavo::cuda::streamed {

// A warp's inputs. They arrive a window at a time, in loads that keep every lane busy, and are dealt out through
// shared memory. A window has kStreamedRows slots: each token for one depth tile, or fewer tokens for several.
template <typename Weight>
class InputWindow {
 public:
  static constexpr int kLaneChunks = WeightTile<Weight>::kParts;
  static constexpr int kChunks = 4 * kLaneChunks;
  static constexpr int kBytes = kStreamedRows * kChunks * kChunkBytes;
  // What a lane multiplies a depth tile by: inputs of token lane / 4, as bf16 pairs.
  using Operands = Chunk[kLaneChunks];

  __device__ InputWindow(const Parameters& parameters, Share share, uint8_t* memory)
      : parameters_(parameters),
        slots_(reinterpret_cast<Chunk*>(memory + parameters.layout.inputs + threadIdx.x / kWarp * kBytes)),
        tokenBits_(tokenBitsOf(parameters.rows)),
        endDepth_(share.depthTiles - threadIdx.x / kWarp) {}

  __device__ void request(int firstDepth) {
    const LinearOp& op = parameters_.op;
#pragma unroll
    for (int i = 0; i < kLaneChunks; i++) {
      const auto [token, column] = chunkOf(firstDepth, i);
      next_[i] = {};
      if (token < parameters_.rows && column < op.weight.columns) {
        next_[i] =
            loadRun<4>(reinterpret_cast<const uint32_t*>(op.input.row<bf16>(0) + token * op.input.stride + column));
      }
    }
  }

  // `depth` counts from the first warp's, and goes round K in steps of kWarps.
  // Each chunk passes through prepare(load, token, column, chunk) as it is dealt out.
  template <typename Prepare>
  __device__ void take(int depth, bool firstRound, Operands& operands, Prepare prepare) {
    const int windowDepths = kWarps * kStreamedRows >> tokenBits_, offset = depth & windowDepths - 1;
    const bool severalWindows = windowDepths < endDepth_;
    if (offset == 0 && (firstRound || severalWindows)) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kLaneChunks; i++) {
        const auto [token, column] = chunkOf(depth, i);
        prepare(i, token, column, next_[i]);
        slots_[place(loadedSlot(i), WeightTile<Weight>::placeOf(threadIdx.x % kChunks))] = next_[i];
      }
      __syncwarp();
      if (severalWindows) request(depth + windowDepths < endDepth_ ? depth + windowDepths : 0);
    }
    const unsigned slot = (unsigned(offset) / kWarps << tokenBits_) + (threadIdx.x % kWarp / 4 & (1 << tokenBits_) - 1);
#pragma unroll
    for (int i = 0; i < kLaneChunks; i++) operands[i] = slots_[place(slot, 4 * i + threadIdx.x % 4)];
  }

  __device__ static int loadedSlot(int load) { return (load * kWarp + threadIdx.x % kWarp) / kChunks; }

 private:
  // The token and column of one of the lane's loads.
  __device__ int2 chunkOf(int firstDepth, int load) const {
    const int slot = loadedSlot(load), depth = firstDepth + (slot >> tokenBits_) * kWarps + threadIdx.x / kWarp;
    return make_int2(slot & (1 << tokenBits_) - 1, depth * WeightTile<Weight>::kColumns + threadIdx.x % kChunks * 8);
  }

  // The four lanes of a token read side by side, and the next token's on the other banks.
  __device__ static int place(unsigned slot, int inSlot) { return slot * kChunks + (inSlot ^ slot % 2 * 4); }

  const Parameters& parameters_;
  Chunk* const slots_;
  const int tokenBits_, endDepth_;
  Chunk next_[kLaneChunks];
};

}  // namespace octavo::cuda::streamed
