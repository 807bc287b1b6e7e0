// Resolves the operands of src/program/ops/operands.ts to addresses, keeping every view inside its buffer.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "addon/fields.h"
#include "addon/names.h"
#include "core/device.h"

namespace octavo {

struct Buffer {
  Allocation memory;
  size_t bytes;
  Matrix matrix;  // Absent in a plain buffer.
};

using Buffers = std::unordered_map<size_t, Buffer>;

const Buffer& findBuffer(const Buffers& buffers, size_t id);

class Views {
 public:
  explicit Views(const Buffers& buffers) : buffers_(buffers) {}

  Tensor tensor(const Fields& parent, const char* name);
  Tensor optionalTensor(const Fields& parent, const char* name);
  Matrix matrix(const Fields& parent, const char* name);
  Norm optionalNorm(const Fields& parent, const char* name);
  const std::unordered_set<size_t>& usedBuffers() const { return used_; }

 private:
  const Buffer& buffer(const Fields& view);

  const Buffers& buffers_;
  std::unordered_set<size_t> used_;
};

float outputScaleOf(const Fields& op, const Tensor& output);

// Picks the overload of `read` for one kind of op.
template <typename T>
using Tag = std::type_identity<T>;

}  // namespace octavo
