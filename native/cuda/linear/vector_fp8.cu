// The ops that quantise and dequantise vector FP8. Their cost is memory, so each thread has several loads in flight.
#include "core/ops/vector_fp8.h"

#include "cuda/context.h"
#include "cuda/linear/vector_fp8.cuh"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;
constexpr int kVectorLanes = kScaleColumns / kRun;
constexpr int kTurns = 4;
constexpr int kBlockVectors = kTurns * kThreads / kVectorLanes;

// A run stays in whole words until it is needed: taking it apart would wait for its load.
template <typename T>
struct Stored {
  Run<uint32_t, kRun * sizeof(T) / 4> words;

  __device__ Run<float, kRun> widen() const {
    T elements[kRun];
    memcpy(elements, &words, sizeof(words));
    Run<float, kRun> values;
#pragma unroll
    for (int i = 0; i < kRun; i++) values[i] = static_cast<float>(elements[i]);
    return values;
  }
};

// A thread's run of one vector. It has fewer than kRun values at a row's end, and none past the last row.
class Place {
 public:
  __device__ Place(const VectorFp8Operands& op, int turn) {
    const unsigned vector = blockIdx.x * kBlockVectors + (turn * kThreads + threadIdx.x) / kVectorLanes;
    row_ = vector / op.scales.columns;
    column_ = vector % op.scales.columns * kScaleColumns + threadIdx.x % kVectorLanes * kRun;
    count_ = row_ < op.values.rows ? op.values.columns - column_ : 0;
  }

  __device__ bool empty() const { return count_ <= 0; }
  __device__ float& scale(const Tensor& scales) const { return scales.row<float>(row_)[column_ / kScaleColumns]; }

  template <typename T>
  __device__ Stored<T> load(const Tensor& tensor) const {
    const T* source = tensor.row<T>(row_) + column_;
    if (count_ >= kRun) return *reinterpret_cast<const Stored<T>*>(source);
    T elements[kRun] = {};
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      if (i < count_) elements[i] = source[i];
    }
    Stored<T> stored;
    memcpy(&stored, elements, sizeof(stored));
    return stored;
  }

  template <typename T>
  __device__ void store(const Tensor& tensor, const Run<float, kRun>& values) const {
    T* target = tensor.row<T>(row_) + column_;
    if (count_ >= kRun) return storeWhole(target, values);
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      if (i < count_) target[i] = T(values[i]);
    }
  }

 private:
  template <typename T>
  __device__ static void storeWhole(T* target, const Run<float, kRun>& values) {
    if constexpr (std::is_same_v<T, __half>) {
      Run<__half2, kRun / 2> pairs;
      for (int i = 0; i < kRun / 2; i++) pairs[i] = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
      *reinterpret_cast<decltype(pairs)*>(target) = pairs;
    } else {
      storeRun(target, values);
    }
  }

  int row_, column_, count_;
};

template <typename Value>
__global__ void __launch_bounds__(kThreads) quantize(const __grid_constant__ VectorFp8Operands op) {
  const Place places[kTurns] = {{op, 0}, {op, 1}, {op, 2}, {op, 3}};
  awaitEarlierKernels();
  Stored<Value> stored[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; turn++) stored[turn] = places[turn].load<Value>(op.values);
#pragma unroll
  for (int turn = 0; turn < kTurns; turn++) {
    Run<float, kRun> values = stored[turn].widen();
    const float scale = divideByVectorScale(values);
    places[turn].store<f8>(op.codes, values);
    if (threadIdx.x % kVectorLanes == 0 && !places[turn].empty()) places[turn].scale(op.scales) = scale;
  }
}

template <typename Value>
__global__ void __launch_bounds__(kThreads) dequantize(const __grid_constant__ VectorFp8Operands op) {
  const Place places[kTurns] = {{op, 0}, {op, 1}, {op, 2}, {op, 3}};
  awaitEarlierKernels();
  Stored<f8> codes[kTurns];
  float scales[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; turn++) {
    codes[turn] = places[turn].load<f8>(op.codes);
    scales[turn] = places[turn].empty() ? 0 : places[turn].scale(op.scales);
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; turn++) {
    Run<float, kRun> values = codes[turn].widen();
#pragma unroll
    for (int i = 0; i < kRun; i++) values[i] *= scales[turn];
    places[turn].store<Value>(op.values, values);
  }
}

using Kernel = void (*)(VectorFp8Operands);

Launch launchFor(Context& context, const VectorFp8Operands& op, Kernel forF32, Kernel forF16, Kernel forBf16) {
  const DType dtype = op.values.dtype;
  const Kernel kernel = context.load(dtype == DType::f32 ? forF32 : dtype == DType::f16 ? forF16 : forBf16);
  const size_t vectors = size_t(op.scales.rows) * op.scales.columns;
  require(vectors <= INT32_MAX, "there are too many vectors for one op");
  return [&context, op, kernel, blocks = ceilDivide<size_t>(vectors, kBlockVectors)](const StepShape&) {
    context.launch(kernel, {dim3(blocks), kThreads}, op);
    context.fence();  // a linear reads its scales without waiting
  };
}

}  // namespace

Launch compile(Context& context, const QuantizeVectorsOp& op) {
  return launchFor(context, op, quantize<float>, quantize<__half>, quantize<bf16>);
}

Launch compile(Context& context, const DequantizeVectorsOp& op) {
  return launchFor(context, op, dequantize<float>, dequantize<__half>, dequantize<bf16>);
}

}  // namespace octavo::cuda
