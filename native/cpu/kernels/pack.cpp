#include "core/ops/linear.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/layout.h"
#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

// A thread's scratch: a row of floats, and room for the same row in any type.
size_t rowBytes(const PackOp& op) { return (paddedToLanes(op.sourceColumns()) + kLanes) * sizeof(float); }

const void* contiguousRow(const PackOp& op, int row, void* scratch) {
  if (!op.transposed) return addressOf(op.source, row);
  withType(op.source.dtype, [&]<typename T>(T) {
    for (int column = 0; column < op.sourceColumns(); ++column) {
      static_cast<T*>(scratch)[column] = op.source.row<T>(column)[row];
    }
  });
  return scratch;
}

void packGroupScales(const PackOp& op, int row) {
  const int target = op.matrixRow(row);
  float* scale = groupScalesOf(op.matrix, target / kStripRows, op.column) + target % kStripRows;
  for (int i = -(op.column % kF8GroupColumns); i < op.columnCount; i += kF8GroupColumns, scale += kStripRows) {
    *scale = op.groupScale(row, op.sourceColumn + i);
  }
}

template <typename Stored>
void packRow(const PackOp& op, int row, char* scratch) {
  void* elements = scratch + rowBytes(op);
  const void* source = contiguousRow(op, row, elements);
  const Stored* packed = static_cast<const Stored*>(elements);
  if (op.source.dtype == kDTypeOf<Stored>) {
    packed = static_cast<const Stored*>(source) + op.sourceColumn;
  } else {
    auto* values = reinterpret_cast<float*>(scratch);
    widenRow(op.source.dtype, source, values, op.sourceColumns());
    if (op.scales) {
      const float scale = op.scales.row<float>(0)[op.matrixRow(row)] = fp8ScaleOf(values, op.sourceColumns());
      divideRow(values + op.sourceColumn, op.columnCount, scale);
    }
    narrowRow(op.matrix.dtype, values + op.sourceColumn, elements, op.columnCount);
  }
  forEachInRow<Stored>(op.matrix, op.matrixRow(row), op.column, op.column + op.columnCount,
                       [packed, first = op.column](size_t column, Stored& target) { target = packed[column - first]; });
  if (op.matrix.dtype == DType::groupedF8) packGroupScales(op, row);
}

template <Chunked Chunk>
void packCompressedRow(const PackOp& op, int row, char*) {
  const int target = op.matrixRow(row);
  Chunk* panel = stripOf<Chunk>(op.matrix, target / kStripRows) + target % kStripRows / kLanes;
  for (int i = 0; i < op.columnCount; i += kRowGroup) {
    const int column = op.column + i;
    Chunk& chunk = panel[column / Chunk::kColumns * kStripPanels];
    chunk.pack(target % kLanes, column % Chunk::kColumns, op, row, op.sourceColumn + i);
  }
}

}  // namespace

Kernel compile(const PackOp& op, Workspace& workspace) {
  workspace.local.reserve(2 * rowBytes(op));
  const auto pack = isChunked(op.matrix.dtype)
                        ? withChunk(op.matrix.dtype, []<typename Chunk>(Chunk) { return &packCompressedRow<Chunk>; })
                        : withType(op.matrix.dtype, []<typename Stored>(Stored) { return &packRow<Stored>; });
  return [op, pack, &workspace](const Step&) {
    forEachRow(workspace, op.sourceRows(),
               [&](int row, int thread) { pack(op, row, workspace.local.as<char>(thread)); });
  };
}

}  // namespace octavo::cpu::OCTAVO_ISA
