// Normalises and quantises a linear's input in one pass. A block holds a row in registers, and takes row after row.
#include "cuda/linear/kernels.h"
#include "cuda/linear/vector_fp8.cuh"

namespace octavo::cuda {
namespace {

constexpr int kRun = 8;
constexpr int kMaxThreads = 1024;

using Values = Run<float, kRun>;

__device__ int columnOf(int run) { return (run * blockDim.x + threadIdx.x) * kRun; }

template <int kRuns>
__device__ void normalize(const Norm& norm, int columns, Values (&values)[kRuns]) {
  const auto meanOf = [&](auto term) {
    float sum = 0;
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      if (columnOf(run) >= columns) continue;
      for (int i = 0; i < kRun; i++) sum += term(values[run][i]);
    }
    return __fdividef(reduceBlock(sum, Sum{}), columns);
  };
  const float mean = norm.kind == Norm::layer ? meanOf([](float x) { return x; }) : 0;
  const float factor = rsqrtf(meanOf([&](float x) { return (x - mean) * (x - mean); }) + norm.epsilon);
#pragma unroll
  for (int i = 0; i < kRuns * kRun; i++) values[i / kRun][i % kRun] = (values[i / kRun][i % kRun] - mean) * factor;
}

__device__ float magnitudeOf(const Values& values) {
  float largest = 0;
  for (int i = 0; i < kRun; i++) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

struct Parameters {
  Tensor input;
  Norm norm;
  InputQuantization quantize;
  Tensor prepared;
  InputScales scales;
  int rows;
  bool forFp4;
};

// FP4's decoder gives lane t of four the columns from 32 t on of a depth tile, eight to a product, even ones first.
__device__ void placeForFp4(f8* row, int column, const Values& values) {
  f8* const first = row + (column & -kScaleColumns) + column / 8 % 4 * 32 + column / 32 % 4 * 4;
#pragma unroll
  for (int odd = 0; odd < 2; odd++) {
    storeRun(first + 16 * odd, Run<float, 4>{values[odd], values[odd + 2], values[odd + 4], values[odd + 6]});
  }
}

template <int kRuns>
__device__ void scaleVectors(const Parameters& parameters, int row, Values (&values)[kRuns]) {
  __shared__ float scales[kRuns * kMaxThreads * kRun / kScaleColumns + 1];
  __syncthreads();  // the last row's have been read
#pragma unroll
  for (int run = 0; run < kRuns; run++) scales[columnOf(run) / kScaleColumns] = divideByVectorScale(values[run]);
  __syncthreads();
  if (const int depth = threadIdx.x; depth * kScaleColumns < parameters.prepared.columns) {
    parameters.scales[vectorScaleIndex(parameters.prepared, true, depth, row)] = scales[depth] / scales[depth + 1];
    parameters.scales[vectorScaleIndex(parameters.prepared, false, depth, row)] = scales[depth];
  }
}

template <int kRuns>
__device__ void quantizeAndStore(const Parameters& parameters, int row, Values (&values)[kRuns]) {
  const auto granularity = parameters.quantize.granularity;
  float scale = granularity == InputQuantization::fixed ? parameters.quantize.scale : 1;
  if (granularity == InputQuantization::token) {
    float largest = 0;
#pragma unroll
    for (int run = 0; run < kRuns; run++) largest = fmaxf(largest, magnitudeOf(values[run]));
    scale = fmaxf(fminf(reduceBlock(largest, Largest{}), parameters.quantize.limit), kSmallestInputMagnitude) *
            (1 / kFp8Max);
    if (threadIdx.x == 0) parameters.scales[row] = scale;
  }
  const float factor = fastReciprocal(scale);
#pragma unroll
  for (int run = 0; run < kRuns; run++) {
    for (int i = 0; i < kRun; i++) values[run][i] *= factor;
    if (columnOf(run) >= parameters.prepared.columns) continue;
    if (parameters.forFp4) {
      placeForFp4(parameters.prepared.row<f8>(row), columnOf(run), values[run]);
    } else {
      storeRun(parameters.prepared, row, columnOf(run), values[run]);
    }
  }
}

template <int kRuns, bool kNormalizes, bool kByVector>
__global__ void __launch_bounds__(kMaxThreads) prepareInput(const __grid_constant__ Parameters parameters) {
  letNextKernelStart();
  const Norm& norm = parameters.norm;
  const int columns = parameters.input.columns;
  Values weights[kRuns] = {}, biases[kRuns] = {};
  Run<uint32_t, kRun / 2> next[kRuns] = {};
  const auto eachRun = [&](auto visit) {
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      if (columnOf(run) < columns) visit(run, columnOf(run));
    }
  };
  const auto request = [&](int row) {
    if (row >= parameters.rows) return;
    eachRun([&](int run, int column) {
      next[run] = loadRun<kRun / 2>(reinterpret_cast<const uint32_t*>(parameters.input.row<bf16>(row) + column));
    });
  };
  if constexpr (kNormalizes) {
    eachRun([&](int run, int column) {
      weights[run] = loadRun<kRun>(norm.weight.row<float>(0) + column);
      if (norm.bias) biases[run] = loadRun<kRun>(norm.bias.row<float>(0) + column);
    });
  }
  awaitEarlierKernels();

  request(blockIdx.x);
  for (int row = blockIdx.x; row < parameters.rows; row += gridDim.x) {
    Values values[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns * kRun; i += 2) {
      const float2 pair = unpackPair(next[i / kRun][i % kRun / 2]);
      values[i / kRun][i % kRun] = pair.x, values[i / kRun][i % kRun + 1] = pair.y;
    }
    request(row + gridDim.x);
    if (const int later = row + 3 * gridDim.x; later < parameters.rows) {
      eachRun([&](int, int column) { prefetchToL2(parameters.input.row<bf16>(later) + column); });
    }
    if constexpr (kNormalizes) {
      normalize(norm, columns, values);
#pragma unroll
      for (int i = 0; i < kRuns * kRun; i++) {
        float& value = values[i / kRun][i % kRun];
        value = fmaf(value, weights[i / kRun][i % kRun], biases[i / kRun][i % kRun]);
      }
    }
    if constexpr (kByVector) scaleVectors(parameters, row, values);
    quantizeAndStore(parameters, row, values);
  }
}

template <int kRuns>
auto kernelFor(const LinearOp& op) {
  const bool plain = op.norm.kind == Norm::none;
  if (op.quantize.granularity == InputQuantization::vector)
    return plain ? prepareInput<kRuns, false, true> : prepareInput<kRuns, true, true>;
  return plain ? prepareInput<kRuns, false, false> : prepareInput<kRuns, true, false>;
}

}  // namespace

RowLaunch compileInputPreparation(Context& context, const LinearOp& op, const Tensor& prepared, InputScales scales) {
  const int chunks = prepared.columns / kRun;
  require(chunks <= 4 * kMaxThreads, "a rank's share of a linear can have at most 32768 inputs: use more ranks");
  // A norm's weights and biases take registers too, so it spreads over more threads.
  const int threadsAimedAt = op.norm.kind == Norm::none ? kMaxThreads / 2 : kMaxThreads;
  const int runs = chunks <= threadsAimedAt ? 1 : chunks <= 2 * threadsAimedAt ? 2 : 4;
  const auto kernel = context.load(runs == 1 ? kernelFor<1>(op) : runs == 2 ? kernelFor<2>(op) : kernelFor<4>(op));
  const int threads = roundUp(ceilDivide(chunks, runs), kWarp);
  int residentBlocks;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&residentBlocks, kernel, threads, 0), "sizing a kernel");
  return [=, &context](int rows) {
    context.launch(kernel, {dim3(std::min(rows, residentBlocks * context.multiprocessors)), threads},
                   {op.input, op.norm, op.quantize, prepared, scales, rows,
                    op.weight.dtype == DType::fp4 && prepared.dtype == DType::f8});
  };
}

}  // namespace octavo::cuda
