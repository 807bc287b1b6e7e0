// The cache's layout: [block][KV head][key or value][token in block][dimension].
#pragma once

#include "core/ops/attention.h"
#include "cuda/matrix_layout.cuh"

namespace octavo::cuda {

// A token's key, in rows of one head. Its value is blockSize rows further on.
__device__ inline uint32_t keyRowOf(const AttentionOp& op, const int32_t* blocks, int kvHead, int position) {
  const uint32_t block = blocks[position >> (__ffs(op.blockSize) - 1)];
  return (block * op.kvHeads + kvHead) * 2 * op.blockSize + (position & (op.blockSize - 1));
}

// Hopper's prefill copies runs of this many rows whole, so the values after a prompt's last are zeroed to its run's
// end.
OCTAVO_SHARED inline int pageRunOf(const AttentionOp& op) { return op.blockSize < 16 ? op.blockSize : 16; }

// A row's chunks are permuted by its position, so that pages can be copied to shared memory as they are, and the
// same chunk of eight neighbouring rows still lies on different banks.
template <int kHeadSize, typename Cached>
struct CacheRow {
  static constexpr int kBytes = kHeadSize * sizeof(Cached);
  static constexpr int kChunks = kBytes / kChunkBytes;
  static constexpr int kPermutedChunks = kChunks % 8 == 0 ? 8 : kChunks % 4 == 0 ? 4 : 2;

  // Where a byte of the head is in its row.
  OCTAVO_SHARED static constexpr unsigned place(unsigned position, unsigned byte) {
    return byte ^ position % 8 / (8 / kPermutedChunks) * kChunkBytes;
  }
};

}  // namespace octavo::cuda
