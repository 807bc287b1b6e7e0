// Latent attention has two forms. The absorbed one folds the expansion into queries and outputs, and attends to the
// cache as it is. The expanded one first makes each head's keys and values, which costs as much as 170 absorbed
// queries and makes each query 3.4 times cheaper.
#pragma once

#include "core/ops/latent_attention.h"
#include "cuda/context.h"
#include "cuda/latent/cache.cuh"

namespace octavo::cuda::latent {

// Which of a step's sequences are expanded.
struct FormRule {
  int mostKeys = 0;  // that scratch memory holds
  int breakEvenRows = 192;

  OCTAVO_SHARED bool expands(const Sequence& sequence) const {
    const int64_t rows = sequence.rowCount, cached = sequence.position;
    return rows >= 32 && cached + rows <= mostKeys && rows * (cached + rows / 2) >= breakEvenRows * cached;
  }
};

// With --deterministic, stripes of keys at fixed positions are dealt out in turn to strands, which are attended to
// apart and merged in order. So a long context spreads over the card, and a query has a bounded number of means.
constexpr int kStripeKeys = 1536, kStrands = 32;

// One query's weighted mean of the latents of some keys.
struct alignas(128) Mean {
  bf16 values[kLatentSize];
  float logWeight;  // base 2
  // In the mean that starts at key 0: how many other means have the rest of its keys, and the first of them.
  int spills, firstSpill;
};

// One pass of the absorbed form, over a window of rows.
struct Absorbed {
  LatentAttentionOp op;
  const Step* step;
  int firstRow, endRow;  // a graph's window ends in dead rows
  FormRule rule;
  bf16* queries;    // [row of the window][head][kLatentSize]
  Mean* means;      // [row of the window][head]
  Mean* spills;     // [partition][spillStride], or with strands [row of the window][head][later strand]
  int spillStride;  // between the means of one query
  bool strands;

  __device__ int liveEnd() const { return min(endRow, step->tokens); }
  __device__ bool isAbsorbed(int row) const { return rule.mostKeys == 0 || !rule.expands(step->sequenceOfRow(row)); }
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
  std::function<void(const Step&, FormRule)> launch;
  int mostKeys = 0;
};
Expansion compileExpansion(Context& context, const LatentAttentionOp& op, const Allocation& scratch, size_t bytes);

}  // namespace octavo::cuda::latent
