// The ops of drafters.
#include "core/ops/draft.h"

#include "core/verdicts.h"
#include "cuda/context.h"
#include "cuda/reduce.cuh"

namespace octavo::cuda {
namespace {

constexpr int kLookUpThreads = 1024;
constexpr int kThreads = 256;
constexpr int kRun = 8;
constexpr int kLineWords = 32;

struct Match {
  int length = 0, end = 0;

  struct Better {
    __device__ Match operator()(Match a, Match b) const {
      return a.length > b.length || (a.length == b.length && a.end > b.end) ? a : b;
    }
  };
};

// A block an output.
__global__ void __launch_bounds__(kLookUpThreads)
    lookUpDrafts(LookUpDraftsOp op, const Step* step, const StepPlan* plan) {
  if (blockIdx.x >= step->outputs) return awaitEarlierKernels();
  const Output output = step->output(blockIdx.x);
  const Sequence sequence = step->sequenceOfRow(output.row);
  const Verdicts* verdicts = plan->verdicts;
  Result& result = plan->results[blockIdx.x];
  int32_t* tokens = op.history.row<int32_t>(sequence.slot);
  // The step's weights have pushed the history out of L2. It comes back while the sampler runs.
  for (int at = threadIdx.x * kLineWords; at < sequence.position; at += kLookUpThreads * kLineWords) {
    prefetchToL2(tokens + at);
  }
  awaitEarlierKernels();
  if (!isLastDraw(sequence, output, verdicts)) return;

  const int last = sequence.positionOf(output.row) + 1, drawn = tokens[last];
  Match best;
  // Several loads at once: the scan is bound by their latency.
  for (int first = last - 1 - threadIdx.x; first >= 0 && best.length < kLongestMatch; first -= kRun * kLookUpThreads) {
    uint32_t hits = 0;
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      const int end = first - i * kLookUpThreads;
      hits |= (end >= 0 && tokens[end] == drawn) << i;
    }
    for (; hits != 0; hits &= hits - 1) {
      const int end = first - (__ffs(hits) - 1) * kLookUpThreads;
      best = Match::Better{}(best, {op.matchLength(tokens, end, last), end});
    }
  }
  best = reduceBlock(best, Match::Better{});
  if (threadIdx.x == 0) result.match = best.length;
  if (threadIdx.x < op.count) op.writeDraft(tokens, best.length > 0 ? best.end : last - 1, last, threadIdx.x);
}

// A block a row.
__global__ void __launch_bounds__(kThreads) copyRows(CopyRowsOp op, const Step* step, const StepPlan* plan) {
  letNextKernelStart();
  if (blockIdx.x >= step->rowsOf(op.extent())) return awaitEarlierKernels();
  const bool keeps = op.route == CopyRowsOp::keep;
  const int row = keeps ? step->output(blockIdx.x).row : blockIdx.x;
  const Sequence& sequence = step->sequenceOfRow(row);
  const bf16* source = op.input.row<bf16>(op.route == CopyRowsOp::recall ? sequence.slot : row);
  bf16* target = op.output.row<bf16>(keeps ? sequence.slot : row);
  awaitEarlierKernels();
  if (keeps && !isLastDraw(sequence, step->output(blockIdx.x), plan->verdicts)) return;

  const bool normalizes = op.norm.kind != Norm::none;
  float inverse = 1;
  if (normalizes) {
    float squares = 0;
    for (int column = threadIdx.x * kRun; column < op.input.columns; column += kThreads * kRun) {
      const auto values = loadRun<kRun>(source + column);
      for (int i = 0; i < kRun; i++) squares += static_cast<float>(values[i]) * static_cast<float>(values[i]);
    }
    inverse = rsqrtf(reduceBlock(squares, Sum{}) / op.input.columns + op.norm.epsilon);
  }
  for (int column = threadIdx.x * kRun; column < op.input.columns; column += kThreads * kRun) {
    const auto values = loadRun<kRun>(source + column);
    Run<float, kRun> scaled;
    if (normalizes) scaled = loadRun<kRun>(op.norm.weight.row<float>(0) + column);
    for (int i = 0; i < kRun; i++) scaled[i] = static_cast<float>(values[i]) * (normalizes ? inverse * scaled[i] : 1);
    storeRun(target + column, scaled);
  }
}

__global__ void __launch_bounds__(kThreads) spreadLogits(SpreadLogitsOp op) {
  letNextKernelStart();
  const int token = blockIdx.y * kThreads + threadIdx.x;
  const int source = token < op.output.columns ? op.sources.row<int32_t>(0)[token] : -1;
  awaitEarlierKernels();
  if (token >= op.output.columns) return;
  op.output.row<float>(blockIdx.x)[token] = op.isColumn(source) ? op.input.row<float>(blockIdx.x)[source] : -INFINITY;
}

}  // namespace

Launch compile(Context& context, const LookUpDraftsOp& op) {
  context.load(lookUpDrafts);
  return [&context, op](const StepShape& shape) {
    if (shape.outputs == 0) return;
    context.launch(lookUpDrafts, {dim3(shape.outputs), kLookUpThreads}, op, context.step, context.plan);
  };
}

Launch compile(Context& context, const CopyRowsOp& op) {
  require(op.input.dtype == DType::bf16 && op.input.columns % kRun == 0, "hidden states must be bf16, in runs of 8");
  context.load(copyRows);
  return [&context, op](const StepShape& shape) {
    const int rows = shape.rowsOf(op.extent());
    if (rows > 0) context.launch(copyRows, {dim3(rows), kThreads}, op, context.step, context.plan);
  };
}

Launch compile(Context& context, const SpreadLogitsOp& op) {
  context.load(spreadLogits);
  return [&context, op](const StepShape& shape) {
    if (shape.outputs == 0) return;
    context.launch(spreadLogits, {dim3(shape.outputs, ceilDivide(op.output.columns, kThreads)), kThreads}, op);
  };
}

}  // namespace octavo::cuda
