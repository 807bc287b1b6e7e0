// Lays checkpoint rows out as tiles, converting or quantising them on the way.
#include "core/ops/linear.h"
#include "cuda/context.h"
#include "cuda/matrix_layout.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 256;

// A block a row.
template <typename Source, typename Target>
__global__ void __launch_bounds__(kThreads) pack(PackOp op) {
  const int row = blockIdx.x, matrixRow = op.matrixRow(row);
  const auto source = [&](int column) { return op.source.row<Source>(0)[op.sourceIndex(row, column)]; };

  float scale = 1;
  if (op.scales) {
    float largest = 0;
    for (int column = threadIdx.x; column < op.sourceColumns(); column += kThreads) {
      largest = fmaxf(largest, fabsf(static_cast<float>(source(column))));
    }
    scale = fmaxf(reduceBlock(largest, Largest{}) / kFp8Max, kSmallestWeightScale);
    if (threadIdx.x == 0) op.scales.row<float>(0)[matrixRow] = scale;
  }
#pragma unroll 8
  for (int i = threadIdx.x; i < op.columnCount; i += kThreads) {
    Target& target = *elementAt<Target>(op.matrix, matrixRow, op.column + i);
    if constexpr (std::is_same_v<Source, Target>) {
      target = source(op.sourceColumn + i);
    } else {
      target = Target(static_cast<float>(source(op.sourceColumn + i)) / scale);
    }
  }
}

template <typename Target>
auto kernelFrom(DType source) {
  return source == DType::f32    ? pack<float, Target>
         : source == DType::f16  ? pack<__half, Target>
         : source == DType::bf16 ? pack<bf16, Target>
                                 : pack<f8, Target>;
}

}  // namespace

Launch compile(Context& context, const PackOp& op) {
  const DType source = op.source.dtype;
  const auto kernel = context.load(op.matrix.dtype == DType::f8 ? kernelFrom<f8>(source) : kernelFrom<bf16>(source));
  return [&context, op, kernel](const StepShape&) {
    // Other kernels read weights without waiting.
    context.fence();
    context.launch(kernel, {dim3(op.sourceRows()), kThreads}, op);
    context.fence();
  };
}

}  // namespace octavo::cuda
