// The ops of drafters.
#include "core/ops/draft.h"

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

// Returns the match's length.
int lookUp(const LookUpDraftsOp& op, int32_t* tokens, int last) {
  int longest = 0, bestEnd = last - 1;
  for (int end = last - 1; end >= 0 && longest < kLongestMatch; --end) {
    if (tokens[end] != tokens[last]) continue;
    const int length = op.matchLength(tokens, end, last);
    if (length > longest) longest = length, bestEnd = end;
  }
  for (int draft = 0; draft < op.count; ++draft) op.writeDraft(tokens, bestEnd, last, draft);
  return longest;
}

}  // namespace

Kernel compile(const LookUpDraftsOp& op, Workspace& workspace) {
  return [op, &workspace](const Step& step) {
    forEachRow(workspace, step.outputs, [&](int index, int) {
      const Output& output = step.output(index);
      const Sequence& sequence = step.sequenceOfRow(output.row);
      if (!isLastDraw(sequence, output, workspace.verdicts.data())) return;
      workspace.results[index].match =
          lookUp(op, op.history.row<int32_t>(sequence.slot), sequence.positionOf(output.row) + 1);
    });
  };
}

Kernel compile(const CopyRowsOp& op, Workspace& workspace) {
  workspace.local.reserve(sizeof(float) * paddedToLanes(op.input.columns));
  return [op, &workspace](const Step& step) {
    const bool keeps = op.route == CopyRowsOp::keep;
    forEachRow(workspace, step.rowsOf(op.extent()), [&](int index, int thread) {
      const int row = keeps ? step.output(index).row : index;
      const Sequence& sequence = step.sequenceOfRow(row);
      if (keeps && !isLastDraw(sequence, step.output(index), workspace.verdicts.data())) return;
      float* values = workspace.local.as<float>(thread);
      const int source = op.route == CopyRowsOp::recall ? sequence.slot : row;
      widenRow(op.input.dtype, addressOf(op.input, source), values, op.input.columns);
      normalizeRow(values, op.input.columns, op.norm);
      narrowRow(op.output.dtype, values, addressOf(op.output, keeps ? sequence.slot : row), op.input.columns);
    });
  };
}

Kernel compile(const SpreadLogitsOp& op, Workspace& workspace) {
  return [op, &workspace](const Step& step) {
    workspace.pool.forEach(step.outputs, [&](int row, int) {
      for (int token = 0; token < op.output.columns; ++token) {
        const int source = op.sources.row<int32_t>(0)[token];
        op.output.row<float>(row)[token] = op.isColumn(source) ? op.input.row<float>(row)[source] : -kInfinity;
      }
    });
  };
}

}  // namespace octavo::cpu::OCTAVO_ISA
