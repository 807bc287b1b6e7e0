// The cache's layout, which is also that of the tiles in shared memory, so that one bulk copy moves eight tokens.
//
// A token is 72 runs of 8 dimensions: its latent, then its rotated key. Each four runs are dealt out word by word
// over neighbouring 16-byte chunks, a run to the same place in each. A lane of a tensor-core product then meets whole
// runs, so queries are loaded, and means stored, 16 bytes at a time.
#pragma once

#include "core/ops/latent_attention.h"
#include "cuda/matrix_layout.cuh"
#include "cuda/numeric.cuh"

namespace octavo::cuda::latent {

constexpr int kLatentSize = 512, kRopeSize = 64, kKeySize = 128, kValueSize = 128;
constexpr int kTokenSize = kLatentSize + kRopeSize;
constexpr int kQuerySize = kKeySize + kRopeSize;
constexpr int kExpandedSize = kKeySize + kValueSize;
constexpr int kRun = 8;
constexpr int kGroupTokens = 8;
constexpr int kGroupSlabBytes = kGroupTokens * kTileRowBytes;

// A run of bf16.
using Pairs = Run<uint32_t, kRun / 2>;

__device__ inline Pairs loadPairs(const bf16* source) { return *reinterpret_cast<const Pairs*>(source); }

__device__ inline Run<float, kRun> unpackRun(const Pairs& pairs) {
  Run<float, kRun> values;
#pragma unroll
  for (int i = 0; i < kRun / 2; i++) {
    const float2 pair = unpackPair(pairs[i]);
    values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
  }
  return values;
}

template <typename Cached>
struct TokenGroup {
  static constexpr bool kWidened = sizeof(Cached) == 1;
  static constexpr int kChunks = kTokenSize * sizeof(Cached) / kChunkBytes;
  static constexpr int kBytes = kGroupTokens * kChunks * kChunkBytes;
  static constexpr int kRunWords = kRun * sizeof(Cached) / 4;

  // bf16 lies in slabs of 64 dimensions, swizzled for wgmma. f8 is never its operand.
  __device__ static int offsetOf(int token, int chunk) {
    if (kWidened) return (chunk * kGroupTokens + token) * kChunkBytes;
    return chunk / 8 * kGroupSlabBytes + offsetInTile(token, chunk % 8 * kChunkBytes);
  }

  __device__ static uint32_t& wordOf(uint8_t* group, int token, int run, int word) {
    return reinterpret_cast<uint32_t*>(group + offsetOf(token, run / 4 * kRunWords + word))[run % 4];
  }

  __device__ static uint8_t* find(const LatentAttentionOp& op, const int32_t* blocks, int position) {
    const int block = blocks[position >> (__ffs(op.blockSize) - 1)];
    return reinterpret_cast<uint8_t*>(op.cache.row<Cached>(block)) +
           (position & (op.blockSize - 1)) / kGroupTokens * kBytes;
  }
};

}  // namespace octavo::cuda::latent
