// The ops that only pick or add rows: embed, recordTokens, addBias and selectOutputs.
#include "core/ops/lookup.h"
#include "core/ops/linear.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/layout.h"
#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

void readRow(const Matrix& matrix, int row, void* scratch, float* values) {
  withType(matrix.dtype, [&]<typename T>(T) {
    forEachInRow<T>(matrix, row, 0, matrix.columns,
                    [=](size_t column, T element) { static_cast<T*>(scratch)[column] = element; });
  });
  widenRow(matrix.dtype, scratch, values, matrix.columns);
}

void embedRow(const EmbedOp& op, const Step& step, int row, float* scratch) {
  const int width = paddedToLanes(op.table.columns);
  float *sums = scratch, *addend = scratch + width, *elements = scratch + 2 * width;
  const Sequence& sequence = step.sequenceOfRow(row);
  const int position = sequence.positionOf(row) + op.ahead;
  const int64_t index = int64_t{op.history.row<int32_t>(sequence.slot)[position]} - op.firstToken;
  if (index >= 0 && index < op.table.rows) {
    readRow(op.table, static_cast<int>(index), elements, sums);
    for (int i = 0; i < width; ++i) sums[i] *= op.gain;
  } else {
    std::fill_n(sums, width, 0.f);
  }
  if (op.positions) {
    readRow(op.positions, position, elements, addend);
    for (int i = 0; i < width; ++i) sums[i] += addend[i];
  }
  narrowRow(op.output.dtype, sums, addressOf(op.output, row), op.output.columns);
}

void recordTokens(const Tensor& history, const Step& step) {
  for (int index = 0; index < step.sequences; ++index) {
    const Sequence& sequence = step.sequence(index);
    if (sequence.newTokenCount == 0) continue;
    std::copy_n(step.at(sequence.newTokens), sequence.newTokenCount,
                history.row<int32_t>(sequence.slot) + sequence.newTokenPosition);
  }
}

}  // namespace

Kernel compile(const RecordTokensOp& op, Workspace&) {
  return [op](const Step& step) { recordTokens(op.history, step); };
}

Kernel compile(const EmbedOp& op, Workspace& workspace) {
  workspace.local.reserve(3 * sizeof(float) * paddedToLanes(op.table.columns));
  return [op, &workspace](const Step& step) {
    recordTokens(op.history, step);
    forEachRow(workspace, step.tokens,
               [&](int row, int thread) { embedRow(op, step, row, workspace.local.as<float>(thread)); });
  };
}

Kernel compile(const AddBiasOp& op, Workspace& workspace) {
  workspace.local.reserve(sizeof(float) * paddedToLanes(op.tensor.columns));
  return [op, &workspace](const Step& step) {
    forEachRow(workspace, step.tokens, [&](int row, int thread) {
      float* sums = workspace.local.as<float>(thread);
      widenRow(op.tensor.dtype, addressOf(op.tensor, row), sums, op.tensor.columns);
      for (int i = 0; i < op.tensor.columns; ++i) sums[i] += op.bias.row<float>(0)[i];
      narrowRow(op.tensor.dtype, sums, addressOf(op.tensor, row), op.tensor.columns);
    });
  };
}

Kernel compile(const SelectOutputsOp& op, Workspace&) {
  return [op](const Step& step) {
    const size_t bytes = static_cast<size_t>(op.input.columns) * bytesOf(op.input.dtype);
    for (int index = 0; index < step.outputs; ++index) {
      std::memcpy(addressOf(op.output, index), addressOf(op.input, step.output(index).row), bytes);
    }
  };
}

}  // namespace octavo::cpu::OCTAVO_ISA
