#include "addon/read_ops.h"

#include "addon/names.h"

namespace octavo {
namespace {

constexpr const char* kExtents[] = {"tokens", "outputs"};
// The enums of these start with `none`, which TypeScript says by leaving the field out.
constexpr const char* kNormKinds[] = {"rms", "layer"};
constexpr const char* kActivations[] = {"silu", "gelu", "geluTanh", "relu"};
constexpr const char* kWeightGranularities[] = {"row", "block"};
constexpr const char* kInputGranularities[] = {"static", "token"};

DType dtypeOf(const Fields& view) { return static_cast<DType>(view.choice("dtype", kDTypeNames)); }

float outputScaleOf(const Fields& op, const Tensor& output) {
  require(op.has("outputScale") == (output.dtype == DType::f8), "outputScale goes with an f8 output, and no other");
  return output.dtype == DType::f8 ? op.real("outputScale") : 1;
}

}  // namespace

const Buffer& findBuffer(const Buffers& buffers, size_t id) {
  const auto found = buffers.find(id);
  require(found != buffers.end(), "there is no buffer ", id);
  return found->second;
}

const Buffer& OpReader::buffer(const Fields& view) {
  const size_t id = view.size("buffer");
  used_.insert(id);
  return findBuffer(buffers_, id);
}

Tensor OpReader::tensor(const Fields& parent, const char* name) {
  const Fields view = parent.object(name);
  const Buffer& source = buffer(view);
  require(!source.matrix, name, " is a view of a matrix's buffer");
  Tensor tensor{nullptr, dtypeOf(view), view.count("rows"), view.count("columns"), view.count("stride")};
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

Tensor OpReader::optionalTensor(const Fields& parent, const char* name) {
  return parent.has(name) ? tensor(parent, name) : Tensor{};
}

Matrix OpReader::matrix(const Fields& parent, const char* name) {
  const Fields view = parent.object(name);
  const Matrix& matrix = buffer(view).matrix;
  require(matrix && matrix.dtype == dtypeOf(view) && matrix.rows == view.count("rows") &&
              matrix.columns == view.count("columns"),
          name, " was not allocated as a matrix of this type and shape");
  return matrix;
}

Norm OpReader::optionalNorm(const Fields& parent, const char* name) {
  if (!parent.has(name)) return {};
  const Fields norm = parent.object(name);
  return {static_cast<Norm::Kind>(1 + norm.choice("kind", kNormKinds)), tensor(norm, "weight"),
          optionalTensor(norm, "bias"), norm.real("epsilon")};
}

PackOp OpReader::pack(const Fields& op) {
  return {.source = tensor(op, "source"),
          .transposed = op.flag("transposed"),
          .sourceColumn = op.count("sourceColumn"),
          .columnCount = op.count("columnCount"),
          .matrix = matrix(op, "matrix"),
          .row = op.count("row"),
          .groupSpacing = op.count("groupSpacing"),
          .column = op.count("column"),
          .scales = optionalTensor(op, "scales")};
}

EmbedOp OpReader::embed(const Fields& op) {
  return {.history = tensor(op, "history"),
          .table = matrix(op, "table"),
          .firstToken = op.count("firstToken"),
          .gain = op.real("gain"),
          .positions = op.has("positions") ? matrix(op, "positions") : Matrix{},
          .output = tensor(op, "output")};
}

LinearOp OpReader::linear(const Fields& op) {
  LinearOp linear{.extent = static_cast<Extent>(op.choice("extent", kExtents)),
                  .input = tensor(op, "input"),
                  .norm = optionalNorm(op, "norm"),
                  .weight = matrix(op, "weight"),
                  .bias = optionalTensor(op, "bias"),
                  .gated = op.flag("gated"),
                  .gain = op.real("gain"),
                  .residual = optionalTensor(op, "residual"),
                  .output = tensor(op, "output")};
  linear.outputScale = outputScaleOf(op, linear.output);
  if (op.has("activation")) linear.activation = static_cast<Activation>(1 + op.choice("activation", kActivations));
  if (op.has("scales")) {
    const Fields scales = op.object("scales");
    linear.scales = {static_cast<WeightScales::Granularity>(1 + scales.choice("granularity", kWeightGranularities)),
                     tensor(scales, "values")};
  }
  if (op.has("quantize")) {
    const Fields quantize = op.object("quantize");
    linear.quantize.granularity =
        static_cast<InputQuantization::Granularity>(1 + quantize.choice("granularity", kInputGranularities));
    if (linear.quantize.granularity == InputQuantization::fixed) linear.quantize.scale = quantize.real("scale");
  }
  return linear;
}

AttentionOp OpReader::attention(const Fields& op) {
  AttentionOp attention{.qkv = tensor(op, "qkv"),
                        .heads = op.count("heads"),
                        .kvHeads = op.count("kvHeads"),
                        .headSize = op.count("headSize"),
                        .groupSize = op.count("groupSize"),
                        .groupOffset = op.count("groupOffset"),
                        .queryNorm = optionalNorm(op, "queryNorm"),
                        .keyNorm = optionalNorm(op, "keyNorm"),
                        .scale = op.real("scale"),
                        .window = op.count("window"),
                        .cache = tensor(op, "cache"),
                        .blockSize = op.count("blockSize"),
                        .keyScale = op.real("keyScale"),
                        .valueScale = op.real("valueScale"),
                        .output = tensor(op, "output")};
  attention.outputScale = outputScaleOf(op, attention.output);
  if (op.has("rope")) {
    const Fields rope = op.object("rope");
    attention.rope = {tensor(rope, "frequencies"), rope.real("gain")};
  }
  return attention;
}

Op OpReader::read(std::string_view kind, const Fields& op) {
  if (kind == "linear") return linear(op);
  if (kind == "attention") return attention(op);
  if (kind == "pack") return pack(op);
  if (kind == "embed") return embed(op);
  if (kind == "addBias") return AddBiasOp{tensor(op, "tensor"), tensor(op, "bias")};
  if (kind == "selectOutputs") return SelectOutputsOp{tensor(op, "input"), tensor(op, "output")};
  if (kind == "allReduce") return AllReduceOp{tensor(op, "tensor")};
  if (kind == "allGather") return AllGatherOp{tensor(op, "input"), tensor(op, "output")};
  return SampleOp{tensor(op, "logits"), op.count("vocabulary"), tensor(op, "history")};
}

}  // namespace octavo
