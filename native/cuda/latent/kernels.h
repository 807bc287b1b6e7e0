// Latent attention has two forms. The absorbed one folds the expansion into queries and outputs, and attends to the
// cache as it is. The expanded one first makes each head's keys and values, which costs as much as 170 absorbed
// queries and makes each query 3.4 times cheaper.
#pragma once

#include "core/ops/latent_attention.h"
#include "cuda/context.h"
#include "cuda/latent/cache.cuh"

namespace octavo::cuda::latent {

// `mostKeys` is what scratch memory holds.
OCTAVO_SHARED inline bool isExpanded(const Sequence& sequence, int mostKeys) {
  const int64_t rows = sequence.rowCount, cached = sequence.position;
  return rows >= 32 && cached + rows <= mostKeys && rows * (cached + rows / 2) >= 192 * cached;
}

// One query's weighted mean of the latents of some keys.
struct alignas(128) Mean {
  bf16 values[kLatentSize];
  float logWeight;  // base 2
  // In the mean that starts at key 0: how many later partitions go on with its keys, and the first of their means.
  int spills, firstSpill;
};

// One pass of the absorbed form, over a window of rows.
struct Absorbed {
  LatentAttentionOp op;
  const Step* step;
  int firstRow, endRow;  // a graph's window ends in dead rows
  int mostExpandedKeys;
  bf16* queries;  // [row of the window][head][kLatentSize]
  Mean* means;    // [row of the window][head]
  Mean* spills;   // [partition][spillStride]
  int spillStride;

  __device__ int liveEnd() const { return min(endRow, step->tokens); }
  __device__ bool isAbsorbed(int row) const {
    return mostExpandedKeys == 0 || !isExpanded(step->sequenceOfRow(row), mostExpandedKeys);
  }
  __device__ size_t indexOf(int row, int head) const { return size_t(row - firstRow) * op.heads + head; }
};

using AbsorbedLaunch = std::function<void(const Absorbed&)>;

constexpr int kWarpQueries = 16, kWarpgroupQueries = 64;

// Absorbs the window's queries. It also rotates the step's first `appendedRows` rows, and adds them to the cache.
std::function<void(const Absorbed&, int appendedRows)> compilePreparation(Context& context,
                                                                          const LatentAttentionOp& op);
// Any card: blocks of kWarpQueries, at most two on a multiprocessor.
AbsorbedLaunch compileWarpAttention(Context& context, const LatentAttentionOp& op);
// Hopper: blocks of kWarpgroupQueries.
AbsorbedLaunch compileWarpgroupAttention(Context& context, const LatentAttentionOp& op);
// Merges each query's means, and expands them to values.
AbsorbedLaunch compileProjection(Context& context);

// Hopper. The launch takes the host's copy of the step, and does the sequences that are expanded.
struct Expansion {
  std::function<void(const Step&)> launch;
  int mostKeys = 0;
};
Expansion compileExpansion(Context& context, const LatentAttentionOp& op, const Allocation& scratch, size_t bytes);

}  // namespace octavo::cuda::latent
