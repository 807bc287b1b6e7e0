// Shares a step's rows between the two forms, and the absorbed ones between passes.
#include <algorithm>
#include <span>

#include "cuda/latent/expanded.h"

namespace octavo::cuda {
namespace {

using namespace latent;

constexpr int kWindowQueries = 1 << 17, kWindowRows = 8192;
// For expanded keys or for strands. A 32k context is expanded for all heads at once, up to 20 heads. Anything larger
// takes its heads in turns.
constexpr size_t kRoomyBytesPerHead = 32 << 20, kMostRoomyBytes = 640 << 20;

struct Rows {
  int first, end;
  bool severalEach;  // some sequence has more than one
};

// The expanded form does not split keys, so fewer than `busyRows` take as long as that many.
FormRule ruleFor(const Step& step, int mostKeys, int busyRows) {
  FormRule rule{mostKeys};
  int idleRows = busyRows;
  for (const Sequence& sequence : std::span(&step.sequence(0), step.sequences)) {
    if (rule.expands(sequence)) idleRows -= sequence.rowCount;
  }
  rule.breakEvenRows += std::max(0, idleRows) * 2 / 7;
  return rule;
}

// From the first absorbed row to the last.
Rows absorbedRows(const StepShape& shape, bool drafts, FormRule rule) {
  if (!shape.step) return {0, shape.tokens, drafts};
  Rows rows{shape.tokens, 0, false};
  for (int index = 0; index < shape.step->sequences; index++) {
    const Sequence& sequence = shape.step->sequence(index);
    if (rule.expands(sequence)) continue;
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
  const bool strands = context.deterministic, expands = context.hopper && !strands;
  const size_t roomyBytes = std::min(op.heads * kRoomyBytesPerHead, kMostRoomyBytes);
  const size_t rowBytes = op.heads * ((strands ? kStrands : 1) * sizeof(Mean) + kLatentSize * sizeof(bf16));
  const int windowRows =
      std::min<int>({op.output.rows, kWindowRows, strands ? int(roomyBytes / rowBytes) : kWindowQueries / op.heads});
  const int spillStride = strands ? 1 : std::max(op.heads, kWarpgroupQueries);
  const size_t queries = size_t(windowRows) * op.heads;
  const size_t spills = strands ? queries * (kStrands - 1) : size_t(2) * context.multiprocessors * spillStride;
  const size_t bytes =
      std::max((queries + spills) * sizeof(Mean) + queries * kLatentSize * sizeof(bf16), expands ? roomyBytes : 0);
  const Allocation scratch = context.scratch(Scratch::latentAttention, bytes);
  const Expansion expansion = expands ? compileExpansion(context, op, scratch, bytes) : Expansion{};

  auto* const means = static_cast<Mean*>(scratch.get());
  const Absorbed common{.op = op,
                        .step = context.step,
                        .queries = reinterpret_cast<bf16*>(means + queries + spills),
                        .means = means,
                        .spills = means + queries,
                        .spillStride = spillStride,
                        .strands = strands};
  const auto prepare = compilePreparation(context, op);
  const AbsorbedLaunch wide = context.hopper ? compileWarpgroupAttention(context, op) : nullptr;
  const bool alwaysWide = wide && (op.heads > kWarpQueries || strands);
  const AbsorbedLaunch narrow = alwaysWide ? nullptr : compileWarpAttention(context, op);
  const AbsorbedLaunch project = compileProjection(context);
  const int busyRows = context.multiprocessors * kExpandedTile / op.heads;

  return [=, scratch = scratch](const StepShape& shape) {
    Absorbed pass = common;
    if (shape.step) pass.rule = ruleFor(*shape.step, expansion.mostKeys, busyRows);
    const Rows rows = absorbedRows(shape, op.drafts, pass.rule);
    if (rows.first >= rows.end) prepare(pass, shape.tokens);
    for (pass.firstRow = rows.first; pass.firstRow < rows.end; pass.firstRow = pass.endRow) {
      pass.endRow = std::min(pass.firstRow + windowRows, rows.end);
      prepare(pass, pass.firstRow == rows.first ? shape.tokens : 0);
      (!narrow || (wide && rows.severalEach) ? wide : narrow)(pass);
      project(pass);
    }
    if (pass.rule.mostKeys > 0) expansion.launch(*shape.step, pass.rule);
  };
}

}  // namespace octavo::cuda
