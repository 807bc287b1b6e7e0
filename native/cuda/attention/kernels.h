#pragma once

#include "core/ops/attention.h"
#include "cuda/attention/plan.h"
#include "cuda/context.h"
#include "cuda/numeric.cuh"

namespace octavo::cuda {

// In scratch memory, a query's mean over one part is followed by its total weight, as a base-2 logarithm.
OCTAVO_SHARED constexpr int partFloatsOf(int headSize) { return headSize + 4; }

// Sequences with few rows, from raw projections to output in one kernel, unless the step appends. Spans that share keys
// leave the means of their other keys in `ownMeans`, as [row][head][partFloatsOf].
Launch compileDecode(Context& context, const AttentionOp& op, float* ownMeans);

// Sequences with more rows: one kernel caches all the step's rows, a second attends through it, and a third merges any
// parts.
struct Prefill {
  AttentionOp op;
  const Step* step;
  const PrefillWork* work;
  float* parts;  // [part of split work][KV head][query][partFloatsOf]
  const float* ownMeans;
  // If not null, the first kernel leaves a Rotation here for each such row, and the second rotates its queries.
  void* rotations;
  float outputFactor;
};
constexpr int kWidestHeadRotatedLate = 128;

// `count` is of rows for the first kernel, and of work for the others.
using PrefillLaunch = std::function<void(const Prefill&, int count)>;
PrefillLaunch compileAppend(Context& context, const AttentionOp& op);
PrefillLaunch compileGenericPrefill(Context& context, const AttentionOp& op);
// Hopper. Null for the sizes of heads and blocks that it lacks.
PrefillLaunch compileWarpgroupPrefill(Context& context, const AttentionOp& op);
PrefillLaunch compileMerge(Context& context);

// The most query heads that read one KV head.
inline int widestGroup(const AttentionOp& op) { return std::min(op.groupSize, op.heads); }

// Calls compile.operator()<head size, the cache's element>().
template <typename Compile>
auto withHeadType(const AttentionOp& op, Compile compile) {
  const auto sized = [&]<int kHeadSize>() {
    return op.cache.dtype == DType::f8 ? compile.template operator()<kHeadSize, f8>()
                                       : compile.template operator()<kHeadSize, bf16>();
  };
  switch (op.headSize) {
    case 32:
      return sized.template operator()<32>();
    case 64:
      return sized.template operator()<64>();
    case 96:
      return sized.template operator()<96>();
    case 128:
      return sized.template operator()<128>();
    case 256:
      return sized.template operator()<256>();
  }
  throw std::invalid_argument("on CUDA, the head size must be 32, 64, 96, 128 or 256, not " +
                              std::to_string(op.headSize));
}

}  // namespace octavo::cuda
