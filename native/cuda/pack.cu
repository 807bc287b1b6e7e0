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

// Each of these takes the 8 columns from `from` on, to `column` of row `tileRow` of the tile.
__device__ void place(Fp4& tile, int tileRow, int column, const PackOp& op, int row, int from) {
  const int lane = tileRow % 8 * 4 + column / 32, half = tileRow / 8;
  const uint32_t codes = op.fp4Codes(row, from);
  uint32_t evenFirst = 0;
  for (int i = 0; i < 8; i++) evenFirst |= (codes >> 4 * i & 0xf) << 4 * (i / 2 + i % 2 * 4);
  tile.codes[half][lane][column / 8 % 4] = evenFirst;
  reinterpret_cast<uint8_t*>(&tile.scales[lane])[2 * half + column / 16 % 2] = op.fp4Scale(row, from);
}

__device__ void place(SparseF8& tile, int tileRow, int column, const PackOp& op, int row, int from) {
  const int firstLane = tileRow % 8 * 4, word = column / 32 % 2 * 2 + tileRow / 8, eighth = column / 8 % 4;
  uint32_t codes = 0, places = 0;
  for (int i = 0; i < 2; i++) {
    const SparseQuad quad = op.sparseQuad(row, from + 4 * i);
    codes |= uint32_t(quad.codes[0] | quad.codes[1] << 8) << 16 * i;
    places |= (quad.places[0] | quad.places[1] << 2) << 4 * i;
  }
  tile.halves[tileRow / 8].codes[column / 32][firstLane + eighth] = codes;
  reinterpret_cast<uint8_t*>(&tile.halves[column / 64].places[firstLane + word])[eighth] =
      places ^ SparseF8::kFirstTwoPlaces;
}

__device__ void place(GroupedF8& tile, int tileRow, int column, const PackOp& op, int row, int from) {
  GroupedF8::Group& group = tile.groups[column / kF8GroupColumns];
  Run<uint8_t, 8> codes;
  for (int i = 0; i < 8; i++) codes[i] = op.source.row<uint8_t>(row)[from + i];
  *reinterpret_cast<Run<uint8_t, 8>*>(group.codes + group.offsetOf(tileRow, column % kF8GroupColumns)) = codes;
  group.scales[tileRow % 8][tileRow / 8] = op.groupScale(row, from);
}

template <typename Tile>
__global__ void __launch_bounds__(kThreads) packCompressed(const __grid_constant__ PackOp op) {
  const int row = blockIdx.x, matrixRow = op.matrixRow(row);
  for (int i = 8 * threadIdx.x; i < op.columnCount; i += 8 * kThreads) {
    const int column = op.column + i;
    auto& tile = *reinterpret_cast<Tile*>(tileAt(op.matrix, matrixRow / kTileRows, column / kTileRowBytes));
    place(tile, matrixRow % kTileRows, column % kTileRowBytes, op, row, op.sourceColumn + i);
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
  const DType source = op.source.dtype, target = op.matrix.dtype;
  const auto kernel = context.load(target == DType::fp4         ? packCompressed<Fp4>
                                   : target == DType::sparseF8  ? packCompressed<SparseF8>
                                   : target == DType::groupedF8 ? packCompressed<GroupedF8>
                                   : target == DType::f8        ? kernelFrom<f8>(source)
                                                                : kernelFrom<bf16>(source));
  return [&context, op, kernel](const StepShape&) {
    // Other kernels read weights without waiting.
    context.fence();
    context.launch(kernel, {dim3(op.sourceRows()), kThreads}, op);
    context.fence();
  };
}

}  // namespace octavo::cuda
