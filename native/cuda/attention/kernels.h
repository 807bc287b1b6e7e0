#pragma once

#include "core/ops/attention.h"
#include "cuda/attention/plan.h"
#include "cuda/context.h"
#include "cuda/numeric.cuh"

namespace octavo::cuda {

// Sequences with few rows, from raw projections to output in one kernel.
Launch compileDecode(Context& context, const AttentionOp& op);
// Sequences with more rows: one kernel fills the cache, and a second attends through it.
Launch compileAppend(Context& context, const AttentionOp& op);
Launch compileGenericPrefill(Context& context, const AttentionOp& op);
// Hopper. Null for head sizes that it lacks.
Launch compileWarpgroupPrefill(Context& context, const AttentionOp& op);

// The most query heads that read one KV head.
inline int widestGroup(const AttentionOp& op) { return std::min(op.groupSize, op.heads); }

// Calls compile.operator()<head size, the cache's element>().
template <typename Compile>
Launch withHeadType(const AttentionOp& op, Compile compile) {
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
