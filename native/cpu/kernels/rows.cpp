#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_ISA {

void widenRow(DType dtype, const void* source, float* target, int count) {
  withType(dtype, [=]<typename T>(T) {
    if constexpr (!std::is_same_v<T, F8>) {
      for (int i = 0; i < count; i += kLanes) store(target + i, loadSome(static_cast<const T*>(source) + i, count - i));
    }
  });
}

void narrowRow(DType dtype, const float* source, void* target, int count) {
  withType(dtype, [=]<typename T>(T) {
    for (int i = 0; i < count; i += kLanes) storeSome(static_cast<T*>(target) + i, load(source + i), count - i);
  });
}

float fp8ScaleOf(const float* values, int count) {
  Floats largest = {};
  for (int i = 0; i < count; i += kLanes) largest = larger(largest, absolute(load(values + i)));
  return std::max(largestLane(largest) / kFp8Max, kSmallestWeightScale);
}

void divideRow(float* values, int count, float divisor) {
  for (int i = 0; i < count; i += kLanes) store(values + i, load(values + i) / divisor);
}

static void subtractMean(float* values, int count) {
  Floats sums = {};
  for (int i = 0; i < count; i += kLanes) sums += load(values + i);
  const float mean = sumOfLanes(sums) / count;
  for (int i = 0; i < count; i += kLanes)
    store(values + i, kLaneIndex < count - i ? load(values + i) - mean : Floats{});
}

void normalizeRow(float* values, int count, const Norm& norm) {
  if (norm.kind == Norm::none) return;
  if (norm.kind == Norm::layer) subtractMean(values, count);
  Floats squares = {};
  for (int i = 0; i < count; i += kLanes) squares = multiplyAdd(load(values + i), load(values + i), squares);
  const float inverse = 1 / std::sqrt(sumOfLanes(squares) / count + norm.epsilon);
  const float* weight = norm.weight.row<float>(0);
  const float* bias = norm.bias.row<float>(0);
  for (int i = 0; i < count; i += kLanes) {
    const Floats scaled = load(values + i) * inverse * loadSome(weight + i, count - i);
    store(values + i, bias ? scaled + loadSome(bias + i, count - i) : scaled);
  }
}

}  // namespace octavo::cpu::OCTAVO_ISA
