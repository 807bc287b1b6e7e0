// What the checks of all ops are made of. Each throws an error that names the operand.
#pragma once

#include "addon/require.h"
#include "core/device.h"

namespace octavo {

// The device that an op is checked for.
struct Target {
  const DeviceTraits& traits;
  const PerGroup<Group>& groups;
};

void checkApart(const Tensor& output, const Tensor& other, const char* name);
void checkType(DType type, const char* name, std::initializer_list<DType> allowed);
void checkShape(const Tensor& tensor, const char* name, int64_t rows, int64_t columns);
void checkAligned(const Tensor& tensor, const char* name);
void checkActivations(const Tensor& tensor, const char* name, std::initializer_list<DType> allowed);
void checkGapless(const Tensor& tensor, const char* name);
void checkVector(const Tensor& tensor, const char* name, int columns);
void checkNorm(const Norm& norm, int columns);
void checkOutputScale(const Tensor& output, float scale, const Target& target);

}  // namespace octavo
