#include "core/ops/vector_fp8.h"

#include "cpu/kernels/rows.h"
#include "cpu/workspace.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

// Calls body(values, codes, scale, count) for every vector.
template <typename Body>
Kernel forEachVector(const VectorFp8Operands& op, Workspace& workspace, Body body) {
  return [op, body, &workspace](const Step&) {
    constexpr int kVectorsPerTask = 64;
    const int across = op.scales.columns;
    const int64_t vectors = int64_t{op.scales.rows} * across;
    workspace.pool.forEach((vectors + kVectorsPerTask - 1) / kVectorsPerTask, [&](int64_t task, int) {
      for (int64_t index = task * kVectorsPerTask; index < std::min(vectors, (task + 1) * kVectorsPerTask); ++index) {
        const int row = index / across, vector = index % across, column = vector * kScaleColumns;
        body(addressOf(op.values, row, column), op.codes.row<F8>(row) + column, op.scales.row<float>(row)[vector],
             std::min(kScaleColumns, op.values.columns - column));
      }
    });
  };
}

// The NaN that CUDA makes, so that the back ends agree in every bit.
Floats withPlainNan(Floats values) { return values != values ? (Floats)(Words{} + 0x7fffffff) : values; }

}  // namespace

Kernel compile(const QuantizeVectorsOp& op, Workspace& workspace) {
  return forEachVector(op, workspace,
                       [dtype = op.values.dtype](const void* source, F8* codes, float& scale, int count) {
                         float values[kScaleColumns];
                         widenRow(dtype, source, values, count);
                         scale = fp8ScaleOf(values, count);
                         for (int i = 0; i < count; i += kLanes)
                           storeSome(codes + i, withPlainNan(load(values + i) / scale), count - i);
                       });
}

Kernel compile(const DequantizeVectorsOp& op, Workspace& workspace) {
  return forEachVector(op, workspace, [dtype = op.values.dtype](void* target, const F8* codes, float scale, int count) {
    float values[kScaleColumns];
    for (int i = 0; i < count; i += kLanes) store(values + i, withPlainNan(loadSome(codes + i, count - i) * scale));
    narrowRow(dtype, values, target, count);
  });
}

}  // namespace octavo::cpu::OCTAVO_ISA
