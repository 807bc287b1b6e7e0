// Normalises and quantises a linear's input in one pass: a block a row, with the row in registers.
#include "cuda/linear/kernels.h"
#include "cuda/reduce.cuh"

namespace octavo::cuda {
namespace {

constexpr int kRun = 8;
constexpr int kRunsPerThread = 4;
constexpr int kMaxThreads = 1024;

using RowShare = Run<float, kRun>[kRunsPerThread];

__device__ int columnOf(int run) { return (run * blockDim.x + threadIdx.x) * kRun; }

__device__ void normalize(const Norm& norm, int columns, RowShare& values) {
  const auto meanOf = [&](auto term) {
    float sum = 0;
#pragma unroll
    for (int run = 0; run < kRunsPerThread; run++) {
      if (columnOf(run) >= columns) continue;
      for (int i = 0; i < kRun; i++) sum += term(values[run][i]);
    }
    return reduceBlock(sum, Sum{}) / columns;
  };
  const float mean = norm.kind == Norm::layer ? meanOf([](float x) { return x; }) : 0;
  const float factor = rsqrtf(meanOf([&](float x) { return (x - mean) * (x - mean); }) + norm.epsilon);
#pragma unroll
  for (int run = 0; run < kRunsPerThread; run++) {
    if (columnOf(run) >= columns) continue;
    const auto weights = loadRun<kRun>(norm.weight.row<float>(0) + columnOf(run));
    const auto biases = norm.bias ? loadRun<kRun>(norm.bias.row<float>(0) + columnOf(run)) : Run<float, kRun>{};
    for (int i = 0; i < kRun; i++) values[run][i] = (values[run][i] - mean) * factor * weights[i] + biases[i];
  }
}

__device__ float magnitudeOf(const Run<float, kRun>& values) {
  float largest = kSmallestInputMagnitude;
  for (int i = 0; i < kRun; i++) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

__global__ void __launch_bounds__(kMaxThreads)
    prepareInput(Tensor input, Norm norm, InputQuantization quantize, Tensor prepared, InputScales scales) {
  letNextKernelStart();
  const int row = blockIdx.x, columns = prepared.columns;
  if (norm.kind != Norm::none && row == 0) {
    for (int column = columnOf(0); column < columns; column += blockDim.x * kRun) {
      prefetchToL2(norm.weight.row<float>(0) + column);
    }
  }
  awaitEarlierKernels();

  Run<bf16, kRun> stored[kRunsPerThread] = {};
#pragma unroll
  for (int run = 0; run < kRunsPerThread; run++) {
    if (columnOf(run) < columns) stored[run] = loadRun<kRun>(input.row<bf16>(row) + columnOf(run));
  }
  RowShare values;
#pragma unroll
  for (int i = 0; i < kRunsPerThread * kRun; i++) values[i / kRun][i % kRun] = stored[i / kRun][i % kRun];
  if (norm.kind != Norm::none) normalize(norm, columns, values);

  float scale = quantize.granularity == InputQuantization::fixed ? quantize.scale : 1;
  if (quantize.granularity == InputQuantization::token) {
    float largest = 0;
#pragma unroll
    for (int run = 0; run < kRunsPerThread; run++) largest = fmaxf(largest, magnitudeOf(values[run]));
    scale = reduceBlock(largest, Largest{}) / kFp8Max;
    if (threadIdx.x == 0) scales.row<float>(0)[row] = scale;
  }
#pragma unroll
  for (int run = 0; run < kRunsPerThread; run++) {
    const int column = columnOf(run);
    if (quantize.granularity == InputQuantization::group) {
      scale = reduceLanes<kScaleColumns / kRun>(magnitudeOf(values[run]), Largest{}) / kFp8Max;
      if (column < columns && column % kScaleColumns == 0) scales.row<float>(column / kScaleColumns)[row] = scale;
    }
    const float factor = 1 / scale;
    for (int i = 0; i < kRun; i++) values[run][i] *= factor;
    if (column < columns) storeRun(prepared, row, column, values[run]);
  }
}

}  // namespace

RowLaunch compileInputPreparation(Context& context, const LinearOp& op, const Tensor& prepared, InputScales scales) {
  const int threads = roundUp(ceilDivide(prepared.columns, kRun * kRunsPerThread), kWarp);
  require(threads <= kMaxThreads, "a rank's share of a linear can have at most 32768 inputs: use more ranks");
  context.load(prepareInput);
  return [&context, op, prepared, scales, threads](int rows) {
    context.launch(prepareInput, {dim3(rows), threads}, op.input, op.norm, op.quantize, prepared, scales);
  };
}

}  // namespace octavo::cuda
