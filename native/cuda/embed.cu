// The ops that only pick or add rows: embed, recordTokens, addBias and selectOutputs.
#include "core/ops/linear.h"
#include "core/ops/lookup.h"
#include "cuda/context.h"
#include "cuda/matrix_layout.cuh"
#include "cuda/numeric.cuh"
#include "cuda/ptx.cuh"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;

// The blocks of a sequence's rows share the work.
__device__ void writeNewTokens(const Step* step, const Sequence& sequence, int32_t* history) {
  const int32_t* newTokens = step->at(sequence.newTokens);
  for (int i = (blockIdx.x - sequence.firstRow) * kThreads + threadIdx.x; i < sequence.newTokenCount;
       i += sequence.rowCount * kThreads) {
    history[sequence.newTokenPosition + i] = newTokens[i];
  }
}

__global__ void __launch_bounds__(kThreads) recordTokens(RecordTokensOp op, const Step* step) {
  letNextKernelStart();
  awaitEarlierKernels();
  if (blockIdx.x >= step->tokens) return;
  const Sequence& sequence = step->sequenceOfRow(blockIdx.x);
  writeNewTokens(step, sequence, op.history.row<int32_t>(sequence.slot));
}

__global__ void __launch_bounds__(kThreads) embed(EmbedOp op, const Step* step) {
  letNextKernelStart();
  awaitEarlierKernels();
  const int row = blockIdx.x;
  if (row >= step->tokens) return;
  const Sequence& sequence = step->sequenceOfRow(row);
  const int32_t* newTokens = step->at(sequence.newTokens);
  int32_t* history = op.history.row<int32_t>(sequence.slot);

  // The sequence's blocks share the history's update, so none may rely on it.
  const int position = sequence.positionOf(row) + op.ahead, newIndex = position - sequence.newTokenPosition;
  const int token = newIndex >= 0 && newIndex < sequence.newTokenCount ? newTokens[newIndex] : history[position];
  writeNewTokens(step, sequence, history);

  const int tableRow = token - op.firstToken;
  for (int column = threadIdx.x * kRun; column < op.output.columns; column += kThreads * kRun) {
    Run<float, kRun> sums{};
    const auto add = [&](const Matrix& table, int index, float gain) {
      const auto values = loadRun<kRun>(elementAt<bf16>(table, index, column));
      for (int i = 0; i < kRun; i++) sums[i] += gain * static_cast<float>(values[i]);
    };
    if (tableRow >= 0 && tableRow < op.table.rows) add(op.table, tableRow, op.gain);
    if (op.positions) add(op.positions, position, 1);
    storeRun(op.output.row<bf16>(row) + column, sums);
  }
}

// Few threads a block, so that it fits beside the two GEMMs around it.
__global__ void __launch_bounds__(kThreads / 2) addBias(AddBiasOp op) {
  letNextKernelStart();
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * kRun;
  if (column >= op.tensor.columns) return;
  auto sums = loadRun<kRun>(op.bias.row<float>(0) + column);
  awaitEarlierKernels();
  bf16* values = op.tensor.row<bf16>(blockIdx.x) + column;
  const auto stored = loadRun<kRun>(values);
  for (int i = 0; i < kRun; i++) sums[i] += static_cast<float>(stored[i]);
  storeRun(values, sums);
}

__global__ void __launch_bounds__(kThreads) selectOutputs(SelectOutputsOp op, const Step* step) {
  letNextKernelStart();
  const int row = blockIdx.x < step->outputs ? step->output(blockIdx.x).row : -1;
  awaitEarlierKernels();
  if (row < 0) return;
  for (int i = threadIdx.x; i < op.input.columns / kRun; i += kThreads) {
    reinterpret_cast<uint4*>(op.output.row<bf16>(blockIdx.x))[i] = reinterpret_cast<uint4*>(op.input.row<bf16>(row))[i];
  }
}

}  // namespace

Launch compile(Context& context, const EmbedOp& op) {
  require(op.output.dtype == DType::bf16, "activations must be bf16");
  require(op.table.dtype == DType::bf16 && (!op.positions || op.positions.dtype == DType::bf16),
          "embeddings must be bf16");
  context.load(embed);
  return [&context, op](const StepShape& shape) {
    context.launch(embed, {dim3(shape.tokens), kThreads}, op, context.step);
  };
}

Launch compile(Context& context, const RecordTokensOp& op) {
  context.load(recordTokens);
  return [&context, op](const StepShape& shape) {
    context.launch(recordTokens, {dim3(shape.tokens), kThreads}, op, context.step);
  };
}

Launch compile(Context& context, const AddBiasOp& op) {
  require(op.tensor.dtype == DType::bf16 && op.tensor.columns % kRun == 0, "activations must be bf16, in runs of 8");
  context.load(addBias);
  return [&context, op](const StepShape& shape) {
    context.launch(addBias, {dim3(shape.tokens, ceilDivide(op.tensor.columns, kThreads / 2 * kRun)), kThreads / 2}, op);
  };
}

Launch compile(Context& context, const SelectOutputsOp& op) {
  require(op.input.dtype == DType::bf16 && op.input.columns % kRun == 0, "hidden states must be bf16, in runs of 8");
  context.load(selectOutputs);
  return [&context, op](const StepShape& shape) {
    if (shape.outputs > 0) context.launch(selectOutputs, {dim3(shape.outputs), kThreads}, op, context.step);
  };
}

}  // namespace octavo::cuda
