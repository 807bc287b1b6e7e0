// Turns the objects of src/program/ops.ts into the structs of core/ops.h, keeping every view inside its buffer.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "addon/fields.h"
#include "core/backend.h"

namespace octavo {

struct Buffer {
  Allocation memory;
  size_t bytes;
  Matrix matrix;  // Absent in a plain buffer.
};

using Buffers = std::unordered_map<size_t, Buffer>;

const Buffer& findBuffer(const Buffers& buffers, size_t id);

class OpReader {
 public:
  explicit OpReader(const Buffers& buffers) : buffers_(buffers) {}

  Op read(std::string_view kind, const Fields& op);
  const std::unordered_set<size_t>& usedBuffers() const { return used_; }

 private:
  const Buffer& buffer(const Fields& view);
  Tensor tensor(const Fields& parent, const char* name);
  Tensor optionalTensor(const Fields& parent, const char* name);
  Matrix matrix(const Fields& parent, const char* name);
  Norm optionalNorm(const Fields& parent, const char* name);
  PackOp pack(const Fields& op);
  EmbedOp embed(const Fields& op);
  LinearOp linear(const Fields& op);
  AttentionOp attention(const Fields& op);

  const Buffers& buffers_;
  std::unordered_set<size_t> used_;
};

}  // namespace octavo
