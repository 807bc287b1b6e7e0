#include "addon/checks.h"

#include <algorithm>

#include "addon/names.h"

namespace octavo {
namespace {

using enum DType;

constexpr size_t kAlignment = 16;

uintptr_t startOf(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data); }
size_t pitchOf(const Tensor& tensor) { return static_cast<size_t>(tensor.stride) * bytesOf(tensor.dtype); }
size_t widthOf(const Tensor& tensor) { return static_cast<size_t>(tensor.columns) * bytesOf(tensor.dtype); }
uintptr_t endOf(const Tensor& tensor) {
  return startOf(tensor) + (tensor.rows - 1) * pitchOf(tensor) + widthOf(tensor);
}

// Views with one pitch may lie side by side in the same rows.
bool overlap(const Tensor& first, const Tensor& second) {
  if (startOf(first) > startOf(second)) return overlap(second, first);
  if (endOf(first) <= startOf(second)) return false;
  if (pitchOf(first) != pitchOf(second)) return true;
  const size_t shift = (startOf(second) - startOf(first)) % pitchOf(first);
  return shift < widthOf(first) || shift + widthOf(second) > pitchOf(first);
}

}  // namespace

void checkApart(const Tensor& output, const Tensor& other, const char* name) {
  require(!overlap(output, other), "output overlaps ", name);
}

void checkType(DType type, const char* name, std::initializer_list<DType> allowed) {
  require(std::ranges::count(allowed, type) > 0, name, " cannot be ", kDTypeNames[static_cast<int>(type)], " here");
}

void checkShape(const Tensor& tensor, const char* name, int64_t rows, int64_t columns) {
  require(tensor.rows == rows && tensor.columns == columns, name, " is ", tensor.rows, " x ", tensor.columns,
          ", expected ", rows, " x ", columns);
}

void checkAligned(const Tensor& tensor, const char* name) {
  require(startOf(tensor) % kAlignment == 0, name, " must start on a 16-byte boundary");
}

void checkActivations(const Tensor& tensor, const char* name, std::initializer_list<DType> allowed) {
  checkType(tensor.dtype, name, allowed);
  require((startOf(tensor) | pitchOf(tensor)) % kAlignment == 0, "rows of ", name, " must start on 16-byte boundaries");
}

void checkGapless(const Tensor& tensor, const char* name) {
  require(tensor.stride == tensor.columns, name, " must have no gap between rows");
}

void checkVector(const Tensor& tensor, const char* name, int columns) {
  checkType(tensor.dtype, name, {f32});
  checkShape(tensor, name, 1, columns);
  checkAligned(tensor, name);
}

void checkNorm(const Norm& norm, int columns) {
  if (norm.kind == Norm::none) return;
  checkVector(norm.weight, "the norm's weight", columns);
  require(norm.epsilon >= 0, "the norm's epsilon is negative");
  if (!norm.bias) return;
  require(norm.kind == Norm::layer, "only a layer norm has a bias");
  checkVector(norm.bias, "the norm's bias", columns);
}

void checkOutputScale(const Tensor& output, float scale, const Target& target) {
  require(output.dtype != f8 || target.traits.fp8Activations, "this device cannot write f8 activations");
  require(scale > 0, "outputScale must be positive");
}

}  // namespace octavo
