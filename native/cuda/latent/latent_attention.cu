// Shares a step's rows between the two forms, and the absorbed ones between passes.
#include <algorithm>

#include "cuda/latent/kernels.h"

namespace octavo::cuda {
namespace {

using namespace latent;

constexpr int kWindowQueries = 1 << 17, kWindowRows = 8192;
// A 32k context is expanded for all heads at once, up to 20 heads. Anything larger takes its heads in turns.
constexpr size_t kExpansionBytesPerHead = 32 << 20, kMostExpansionBytes = 640 << 20;

struct Rows {
  int first, end;
  bool severalEach;  // some sequence has more than one
};

// From the first absorbed row to the last.
Rows absorbedRows(const StepShape& shape, bool drafts, int mostExpandedKeys) {
  if (!shape.step) return {0, shape.tokens, drafts};
  Rows rows{shape.tokens, 0, false};
  for (int index = 0; index < shape.step->sequences; index++) {
    const Sequence& sequence = shape.step->sequence(index);
    if (isExpanded(sequence, mostExpandedKeys)) continue;
    rows = {std::min(rows.first, sequence.firstRow), std::max(rows.end, sequence.firstRow + sequence.rowCount),
            rows.severalEach || sequence.rowCount > 1};
  }
  return rows;
}

void checkSupported(const LatentAttentionOp& op) {
  require(op.queries.dtype == DType::bf16, "activations must be bf16");
  require(op.scale > 0, "the attention scale must be positive");
  require(op.latentSize() == kLatentSize && op.ropeSize == kRopeSize && op.keySize == kKeySize &&
              op.valueSize == kValueSize,
          "on CUDA, latent attention needs kv_lora_rank 512, qk_rope_head_dim 64, and qk_nope_head_dim and "
          "v_head_dim 128");
  require(op.blockSize >= kGroupTokens, "on CUDA, latent attention needs a --block-size of at least 8");
}

}  // namespace

Launch compile(Context& context, const LatentAttentionOp& op) {
  checkSupported(op);
  const int windowRows = std::min({op.output.rows, kWindowRows, kWindowQueries / op.heads});
  const int spillStride = std::max(op.heads, kWarpgroupQueries);
  const size_t queries = size_t(windowRows) * op.heads, spills = size_t(2) * context.multiprocessors * spillStride;
  const bool expands = context.hopper && !context.deterministic;
  const size_t bytes = std::max((queries + spills) * sizeof(Mean) + queries * kLatentSize * sizeof(bf16),
                                expands ? std::min(op.heads * kExpansionBytesPerHead, kMostExpansionBytes) : 0);
  const Allocation scratch = context.scratch(Scratch::latentAttention, bytes);
  const Expansion expansion = expands ? compileExpansion(context, op, scratch, bytes) : Expansion{};

  auto* const means = static_cast<Mean*>(scratch.get());
  const Absorbed common{.op = op,
                        .step = context.step,
                        .queries = reinterpret_cast<bf16*>(means + queries + spills),
                        .means = means,
                        .spills = means + queries,
                        .spillStride = spillStride};
  const auto prepare = compilePreparation(context, op);
  const AbsorbedLaunch wide = context.hopper ? compileWarpgroupAttention(context, op) : nullptr;
  const bool alwaysWide = wide && (op.heads > kWarpQueries || context.deterministic);
  const AbsorbedLaunch narrow = alwaysWide ? nullptr : compileWarpAttention(context, op);
  const AbsorbedLaunch project = compileProjection(context);

  return [=, scratch = scratch](const StepShape& shape) {
    Absorbed pass = common;
    pass.mostExpandedKeys = shape.step ? expansion.mostKeys : 0;
    const Rows rows = absorbedRows(shape, op.drafts, pass.mostExpandedKeys);
    if (rows.first >= rows.end) prepare(pass, shape.tokens);
    for (pass.firstRow = rows.first; pass.firstRow < rows.end; pass.firstRow = pass.endRow) {
      pass.endRow = std::min(pass.firstRow + windowRows, rows.end);
      prepare(pass, pass.firstRow == rows.first ? shape.tokens : 0);
      (!narrow || (wide && rows.severalEach) ? wide : narrow)(pass);
      project(pass);
    }
    if (pass.mostExpandedKeys > 0) expansion.launch(*shape.step);
  };
}

}  // namespace octavo::cuda
