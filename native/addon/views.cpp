#include "addon/views.h"

namespace octavo {
namespace {

DType dtypeOf(const Fields& view) { return static_cast<DType>(view.choice("dtype", kDTypeNames)); }

}  // namespace

float outputScaleOf(const Fields& op, const Tensor& output) {
  require(op.has("outputScale") == (output.dtype == DType::f8), "outputScale goes with an f8 output, and no other");
  return output.dtype == DType::f8 ? op.real("outputScale") : 1;
}

const Buffer& findBuffer(const Buffers& buffers, size_t id) {
  const auto found = buffers.find(id);
  require(found != buffers.end(), "there is no buffer ", id);
  return found->second;
}

const Buffer& Views::buffer(const Fields& view) {
  const size_t id = view.size("buffer");
  used_.insert(id);
  return findBuffer(buffers_, id);
}

Tensor Views::tensor(const Fields& parent, const char* name) {
  const Fields view = parent.object(name);
  const Buffer& source = buffer(view);
  require(!source.matrix, name, " is a view of a matrix's buffer");
  Tensor tensor{nullptr, dtypeOf(view), view.count("rows"), view.count("columns"), view.count("stride")};
  require(!isCompressed(tensor.dtype), name, " has a type that only matrices have");
  require(tensor.rows > 0 && tensor.columns > 0, name, " is empty");
  require(tensor.stride >= tensor.columns, name, " has a stride of ", tensor.stride, " for ", tensor.columns,
          " columns");
  const size_t offset = view.size("offset");
  const size_t elementBytes = bytesOf(tensor.dtype);
  require(offset % elementBytes == 0, name, " starts inside an element");
  const size_t end = offset + (static_cast<size_t>(tensor.rows - 1) * tensor.stride + tensor.columns) * elementBytes;
  require(end <= source.bytes, name, " ends at byte ", end, " of a buffer of ", source.bytes);
  tensor.data = static_cast<char*>(source.memory.get()) + offset;
  return tensor;
}

Tensor Views::optionalTensor(const Fields& parent, const char* name) {
  return parent.has(name) ? tensor(parent, name) : Tensor{};
}

Matrix Views::matrix(const Fields& parent, const char* name) {
  const Fields view = parent.object(name);
  const Matrix& matrix = buffer(view).matrix;
  require(matrix && matrix.dtype == dtypeOf(view) && matrix.rows == view.count("rows") &&
              matrix.columns == view.count("columns"),
          name, " was not allocated as a matrix of this type and shape");
  return matrix;
}

Norm Views::optionalNorm(const Fields& parent, const char* name) {
  if (!parent.has(name)) return {};
  const Fields norm = parent.object(name);
  return {static_cast<Norm::Kind>(1 + norm.choice("kind", kNormKinds)), tensor(norm, "weight"),
          optionalTensor(norm, "bias"), norm.real("epsilon")};
}

}  // namespace octavo
