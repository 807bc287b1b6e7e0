#include <span>

#include "cuda/attention/kernels.h"

namespace octavo::cuda {
namespace {

// With fewer rows, or fewer keys for the mean one, the prefill kernel cannot hide the rotation of its queries.
bool hidesRotation(const Step& step) {
  constexpr int kFewestRows = 2048, kFewestKeys = 1024;
  int64_t rows = 0, keys = 0;
  for (const Sequence& sequence : std::span(&step.sequence(0), step.sequences)) {
    if (sequence.rowCount <= kGraphSequenceRows) continue;
    rows += sequence.rowCount, keys += int64_t{sequence.rowCount} * (sequence.position + sequence.rowCount / 2);
  }
  return rows >= kFewestRows && keys >= kFewestKeys * rows;
}

}  // namespace

Launch compile(Context& context, const AttentionOp& op) {
  require(op.qkv.dtype == DType::bf16, "activations must be bf16");
  require(op.scale > 0, "the attention scale must be positive");
  require(widestGroup(op) <= kPrefillQueries, "on CUDA, at most 128 query heads can share a KV head");
  const PrefillLaunch warpgroup = context.hopper ? compileWarpgroupPrefill(context, op) : nullptr;
  const PrefillLaunch attend = warpgroup ? warpgroup : compileGenericPrefill(context, op);
  const bool canRotateLate = warpgroup && op.headSize <= kWidestHeadRotatedLate;
  const size_t meanBytes = partFloatsOf(op.headSize) * sizeof(float);
  const Allocation parts =
      context.scratch(Scratch::attentionParts, budgetOf(context, op).mostMergedBlocks() * kPrefillQueries * meanBytes);
  // The rotations, then the own means.
  const size_t rotationFloats = size_t(context.limits.tokens) * op.headSize;
  const Allocation rows = context.scratch(
      Scratch::attentionRotations,
      rotationFloats * sizeof(float) + std::min(kMostSharingRows, context.limits.tokens) * op.heads * meanBytes);
  float* const ownMeans = static_cast<float*>(rows.get()) + rotationFloats;
  return [=, &context, append = compileAppend(context, op), decode = compileDecode(context, op, ownMeans),
          merge = compileMerge(context)](const StepShape& shape) {
    const bool rotatesLate = canRotateLate && shape.prefillCount > 0 && hidesRotation(*shape.step);
    const Prefill prefill{op,
                          context.step,
                          reinterpret_cast<const PrefillWork*>(context.plan->work() + shape.decodeCount),
                          static_cast<float*>(parts.get()),
                          ownMeans,
                          rotatesLate ? rows.get() : nullptr,
                          op.valueScale / op.outputScale};
    if (shape.appends) append(prefill, shape.tokens);
    if (shape.decodeCount > 0) decode(shape);
    if (shape.prefillCount > 0) attend(prefill, shape.prefillCount);
    if (shape.splitPrefillCount > 0) merge(prefill, shape.splitPrefillCount);
  };
}

}  // namespace octavo::cuda
