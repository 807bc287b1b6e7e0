#include "addon/check_ops.h"

#include <algorithm>
#include <bit>

#include "addon/names.h"
#include "addon/require.h"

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

struct Checker {
  const DeviceTraits& traits;
  int ranks;

  void checkOutputScale(const Tensor& output, float scale) const {
    require(output.dtype != f8 || traits.fp8Activations, "this device cannot write f8 activations");
    require(scale > 0, "outputScale must be positive");
  }

  void checkQuantization(const LinearOp& op) const {
    const auto granularity = op.quantize.granularity;
    require(op.input.dtype != f8 || (granularity == InputQuantization::fixed && op.norm.kind == Norm::none),
            "an f8 input needs static quantisation and no norm");
    if (granularity == InputQuantization::none) return;
    require(traits.fp8Activations, "this device cannot quantise activations");
    require(op.weight.dtype == f8, "only a linear with f8 weights can quantise its input");
    require(op.quantize.scale > 0, "the input's scale must be positive");
  }

  static void checkScales(const WeightScales& scales, const Matrix& weight) {
    require((scales.granularity != WeightScales::none) == (weight.dtype == f8),
            "scales go with f8 weights, and no others");
    if (scales.granularity == WeightScales::row) checkVector(scales.values, "scales", weight.rows);
    if (scales.granularity != WeightScales::block) return;
    checkType(scales.values.dtype, "scales", {f32});
    checkShape(scales.values, "scales", weight.rows / kRowGroup, ceilDivide(weight.columns, kScaleColumns));
    checkGapless(scales.values, "scales");
    checkAligned(scales.values, "scales");
  }

  void operator()(const PackOp& op) const {
    checkType(op.source.dtype, "source", {f32, f16, bf16, f8});
    require(op.source.dtype != f8 || op.matrix.dtype == f8, "an f8 source needs an f8 matrix");
    require(op.columnCount > 0 && op.sourceColumn + op.columnCount <= op.sourceColumns(), op.columnCount,
            " columns from ", op.sourceColumn, " are not within the source's ", op.sourceColumns());
    require(op.column + op.columnCount <= op.matrix.columns, op.columnCount, " columns from ", op.column,
            " are not within the matrix's ", op.matrix.columns);
    require(op.groupSpacing == kRowGroup || op.groupSpacing == 2 * kRowGroup, "groupSpacing must be 8 or 16");
    require(op.sourceRows() <= op.matrix.rows - op.row && op.matrixRow(op.sourceRows() - 1) < op.matrix.rows,
            op.sourceRows(), " rows from ", op.row, " are not within the matrix's ", op.matrix.rows);
    const bool quantizes = op.matrix.dtype == f8 && op.source.dtype != f8;
    require(static_cast<bool>(op.scales) == quantizes, "scales go with a wider source for an f8 matrix, and no other");
    if (quantizes) checkVector(op.scales, "scales", op.matrix.rows);
  }

  void operator()(const EmbedOp& op) const {
    checkType(op.history.dtype, "history", {i32});
    require(op.table.dtype != f8 && op.positions.dtype != f8, "a table has no scales, so it cannot be f8");
    checkActivations(op.output, "output", {bf16, f32});
    checkShape(op.output, "output", op.output.rows, op.table.columns);
    require(!op.positions || op.positions.columns == op.table.columns, "positions and table differ in width");
  }

  void operator()(const LinearOp& op) const {
    checkActivations(op.input, "input", {bf16, f32, f8});
    checkShape(op.input, "input", op.input.rows, op.weight.columns);
    checkNorm(op.norm, op.weight.columns);
    checkScales(op.scales, op.weight);
    checkQuantization(op);
    if (op.bias) checkVector(op.bias, "bias", op.weight.rows);
    checkActivations(op.output, "output", {op.input.dtype == f8 ? bf16 : op.input.dtype, f32, f8});
    checkShape(op.output, "output", op.input.rows, op.weight.rows / (op.gated ? 2 : 1));
    checkOutputScale(op.output, op.outputScale);
    checkApart(op.output, op.input, "input");
    if (!op.residual) return;
    require(op.output.dtype != f8, "an f8 output cannot have a residual");
    checkActivations(op.residual, "residual", {op.output.dtype});
    checkShape(op.residual, "residual", op.output.rows, op.output.columns);
    checkApart(op.output, op.residual, "residual");
  }

  void operator()(const AttentionOp& op) const {
    require(op.heads > 0 && op.headSize > 0 && op.headSize % 2 == 0, "there must be heads, of an even size");
    require(op.groupOffset < op.groupSize, "groupOffset must be below groupSize");
    const int kvHeads = (op.heads - 1 + op.groupOffset) / op.groupSize + 1;
    require(op.kvHeads == kvHeads, "the query heads read ", kvHeads, " KV heads, not ", op.kvHeads);
    const int64_t headSize = op.headSize;
    const int64_t columns = (op.heads + int64_t{2} * op.kvHeads) * headSize;
    checkActivations(op.qkv, "qkv", {bf16, f32});
    require(op.qkv.columns >= columns, "qkv has ", op.qkv.columns, " columns, and its heads need ", columns);
    for (const Norm* norm : {&op.queryNorm, &op.keyNorm}) {
      require(norm->kind != Norm::layer, "queries and keys take only RMS norms");
      checkNorm(*norm, op.headSize);
    }
    if (op.rope.frequencies) checkVector(op.rope.frequencies, "frequencies", op.headSize / 2);
    require(std::has_single_bit(static_cast<unsigned>(op.blockSize)), "blockSize must be a power of two");
    checkType(op.cache.dtype, "cache", {op.qkv.dtype, f8});
    checkShape(op.cache, "cache", op.cache.rows, 2 * headSize * op.kvHeads * op.blockSize);
    checkAligned(op.cache, "cache");
    if (op.cache.stride != op.cache.columns) checkActivations(op.cache, "cache", {op.cache.dtype});
    require(op.keyScale > 0 && op.valueScale > 0, "keyScale and valueScale must be positive");
    require(op.cache.dtype == f8 || (op.keyScale == 1 && op.valueScale == 1), "only an f8 cache has scales");
    checkActivations(op.output, "output", {op.qkv.dtype, f8});
    checkShape(op.output, "output", op.qkv.rows, op.heads * headSize);
    checkOutputScale(op.output, op.outputScale);
    checkApart(op.output, op.qkv, "qkv");
  }

  void operator()(const AddBiasOp& op) const {
    checkActivations(op.tensor, "tensor", {bf16, f32});
    checkVector(op.bias, "bias", op.tensor.columns);
  }

  void operator()(const SelectOutputsOp& op) const {
    checkActivations(op.input, "input", {bf16, f32});
    checkActivations(op.output, "output", {op.input.dtype});
    checkShape(op.output, "output", op.output.rows, op.input.columns);
    checkApart(op.output, op.input, "input");
  }

  void operator()(const AllReduceOp& op) const {
    require(ranks > 1, "the device has no group");
    checkActivations(op.tensor, "tensor", {bf16, f32});
    checkGapless(op.tensor, "tensor");
  }

  void operator()(const AllGatherOp& op) const {
    require(ranks > 1, "the device has no group");
    checkActivations(op.input, "input", {f32});
    checkGapless(op.input, "input");
    checkActivations(op.output, "output", {f32});
    checkShape(op.output, "output", op.input.rows, int64_t{op.input.columns} * ranks);
    checkApart(op.output, op.input, "input");
  }

  void operator()(const SampleOp& op) const {
    checkActivations(op.logits, "logits", {f32});
    require(op.vocabulary > 0 && op.vocabulary <= op.logits.columns, "a vocabulary of ", op.vocabulary,
            " does not fit ", op.logits.columns, " logits");
    checkType(op.history.dtype, "history", {i32});
  }
};

}  // namespace

void checkOp(const Op& op, const DeviceTraits& traits, int ranks) { std::visit(Checker{traits, ranks}, op); }

}  // namespace octavo
