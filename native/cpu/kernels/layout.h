// Weights, keys and values are stored as panels: kLanes rows, one to a lane, so that a product needs no sum across
// lanes. A panel is a run of steps, each holding kStepDepth columns of all its rows.
#pragma once

#include "cpu/kernels/compressed.h"

namespace octavo::cpu::OCTAVO_ISA {

constexpr int kStepElements = kStepDepth * kLanes;
// A product works on a strip of panels at once.
constexpr int kStripPanels = 4;
constexpr int kStripRows = kStripPanels * kLanes;
constexpr int kStripStepElements = kStripPanels * kStepElements;

// A step is stored column after column, except that bf16 keeps each lane's neighbouring columns together, and f8 is
// in whichever order decodes fastest.
template <typename T>
constexpr int indexInStep(unsigned lane, unsigned column) {
  if (std::is_same_v<T, F8>) return f8IndexInStep(lane, column);
  return std::is_same_v<T, Bf16> ? (column / 2 * kLanes + lane) * 2 + column % 2 : column * kLanes + lane;
}

// Calls visit(column, element) along one lane of a panel whose steps are `stepStride` elements apart.
template <typename T, typename Visit>
void forEachInLane(T* panel, size_t stepStride, int lane, size_t begin, size_t end, Visit visit) {
  const auto single = [&](size_t column) {
    visit(column, panel[column / kStepDepth * stepStride + indexInStep<T>(lane, column % kStepDepth)]);
  };
  size_t column = begin;
  for (; column < end && column % kStepDepth != 0; ++column) single(column);
  for (T* step = panel + column / kStepDepth * stepStride; column + kStepDepth <= end; step += stepStride) {
    for (int part = 0; part < kStepDepth; ++part) visit(column++, step[indexInStep<T>(lane, part)]);
  }
  for (; column < end; ++column) single(column);
}

// A matrix is a run of strips, the last padded with zeros. The panels of a strip take turns step by step, or chunk by
// chunk, so that a linear reads its weights as one stream. This is how many T a strip has for so many columns.
template <typename T>
constexpr size_t stripLength(int columns) {
  if constexpr (Chunked<T>) return static_cast<size_t>(ceilDivide(columns, T::kColumns)) * kStripPanels;
  return static_cast<size_t>(columns) * kStripRows;
}

// A strip of groupedF8 is one of f8, followed by its rows' scales for one group after another.
inline size_t stripBytes(DType dtype, int columns) {
  const auto bytes = [=]<typename T>(T) { return stripLength<T>(columns) * sizeof(T); };
  const size_t groups = dtype == DType::groupedF8 ? ceilDivide(columns, kF8GroupColumns) : 0;
  return isChunked(dtype) ? withChunk(dtype, bytes) : withType(dtype, bytes) + groups * kStripRows * sizeof(float);
}

inline size_t matrixBytes(DType dtype, int rows, int columns) {
  return ceilDivide(rows, kStripRows) * stripBytes(dtype, columns);
}

template <typename T>
T* stripOf(const Matrix& matrix, int strip) {
  return reinterpret_cast<T*>(static_cast<char*>(matrix.data) + strip * stripBytes(matrix.dtype, matrix.columns));
}

inline float* groupScalesOf(const Matrix& matrix, int strip, int column) {
  F8* const end = stripOf<F8>(matrix, strip) + stripLength<F8>(matrix.columns);
  return reinterpret_cast<float*>(end) + column / kF8GroupColumns * kStripRows;
}

template <typename T, typename Visit>
void forEachInRow(const Matrix& matrix, int row, int begin, int end, Visit visit) {
  T* panel = stripOf<T>(matrix, row / kStripRows) + row % kStripRows / kLanes * kStepElements;
  forEachInLane(panel, kStripStepElements, row % kLanes, begin, end, visit);
}

}  // namespace octavo::cpu::OCTAVO_ISA
