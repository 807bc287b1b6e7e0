#include "core/ops/linear.h"

#include "addon/checks.h"
#include "addon/ops/weights.h"

namespace octavo {

using enum DType;

namespace {

constexpr const char* kWeightGranularities[] = {"row", "block", "vector"};
constexpr const char* kInputGranularities[] = {"static", "token", "vector"};

void checkQuantization(const LinearOp& op, const DeviceTraits& traits) {
  const auto granularity = op.quantize.granularity;
  require(op.input.dtype != f8 || (granularity == InputQuantization::fixed && op.norm.kind == Norm::none),
          "an f8 input needs static quantisation and no norm");
  if (granularity == InputQuantization::none) return;
  require(traits.fp8Activations, "this device cannot quantise activations");
  require(isQuantized(op.weight.dtype), "only a linear with f8 weights, or compressed ones, can quantise its input");
  require(op.weight.dtype != fp4 || granularity == InputQuantization::token, "fp4 weights take only token scales");
  require(granularity != InputQuantization::vector || op.scales.granularity != WeightScales::row,
          "an input in vectors needs block or vector scales");
  require(op.quantize.limit > 0, "the input's limit must be positive");
  require(op.quantize.scale > 0, "the input's scale must be positive");
}

void checkCompressedSource(const PackOp& op) {
  const DType type = op.matrix.dtype;
  checkType(op.source.dtype, "source", {type == fp4 ? u8 : f8});
  checkType(op.faults.dtype, "faults", {i32});
  require(!op.transposed, "the source of a compressed type cannot be transposed");
  require((op.sourceColumn | op.columnCount | op.column) % kRowGroup == 0,
          "a compressed type is packed in multiples of 8 columns");
  if (type == sparseF8 && !op.companion) return;
  require(static_cast<bool>(op.companion), "group scales need a companion");
  const int span = type == sparseF8 ? 8 : type == fp4 ? kFp4GroupColumns : kF8GroupColumns;
  require((op.sourceColumn - op.column) % span == 0, "groups must stay whole");
  checkType(op.companion.dtype, "companion", {type == groupedF8 ? f32 : u8});
  checkShape(op.companion, "companion", op.source.rows, ceilDivide(op.sourceColumns(), span));
}

}  // namespace

WeightScales readScales(const Fields& parent, Views& views) {
  if (!parent.has("scales")) return {};
  const Fields scales = parent.object("scales");
  return {static_cast<WeightScales::Granularity>(1 + scales.choice("granularity", kWeightGranularities)),
          views.tensor(scales, "values")};
}

void checkScales(const WeightScales& scales, const Matrix& weight) {
  require((scales.granularity != WeightScales::none) == isQuantized(weight.dtype),
          "scales go with f8 weights and compressed ones, and no others");
  if (scales.granularity == WeightScales::none) return;
  if (scales.granularity == WeightScales::row) return checkVector(scales.values, "scales", weight.rows);
  require(weight.dtype == f8, "a compressed type takes only row scales");
  const int runs = ceilDivide(weight.columns, kScaleColumns);
  const bool blocks = scales.granularity == WeightScales::block;
  checkType(scales.values.dtype, "scales", {f32});
  checkShape(scales.values, "scales", weight.rows / (blocks ? kRowGroup : kMatrixRowMultiple),
             blocks ? runs : runs * kMatrixRowMultiple);
  checkGapless(scales.values, "scales");
  checkAligned(scales.values, "scales");
}

PackOp read(Tag<PackOp>, const Fields& op, Views& views) {
  return {.source = views.tensor(op, "source"),
          .companion = views.optionalTensor(op, "companion"),
          .faults = views.optionalTensor(op, "faults"),
          .transposed = op.flag("transposed"),
          .sourceColumn = op.count("sourceColumn"),
          .columnCount = op.count("columnCount"),
          .matrix = views.matrix(op, "matrix"),
          .row = op.count("row"),
          .groupSpacing = op.count("groupSpacing"),
          .column = op.count("column"),
          .scales = views.optionalTensor(op, "scales")};
}

void check(const PackOp& op, const Target&) {
  require(static_cast<bool>(op.faults) == isCompressed(op.matrix.dtype),
          "faults go with compressed types, and no others");
  if (isCompressed(op.matrix.dtype)) {
    checkCompressedSource(op);
  } else {
    checkType(op.source.dtype, "source", {f32, f16, bf16, f8});
    require(op.source.dtype != f8 || op.matrix.dtype == f8, "an f8 source needs an f8 matrix");
    require(!op.companion, "only a compressed type has a companion");
  }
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

LinearOp read(Tag<LinearOp>, const Fields& op, Views& views) {
  LinearOp linear{.extent = static_cast<Extent>(op.choice("extent", kExtents)),
                  .input = views.tensor(op, "input"),
                  .norm = views.optionalNorm(op, "norm"),
                  .weight = views.matrix(op, "weight"),
                  .scales = readScales(op, views),
                  .bias = views.optionalTensor(op, "bias"),
                  .gated = op.flag("gated"),
                  .gain = op.real("gain"),
                  .residual = views.optionalTensor(op, "residual"),
                  .output = views.tensor(op, "output")};
  linear.outputScale = outputScaleOf(op, linear.output);
  if (op.has("activation")) linear.activation = static_cast<Activation>(1 + op.choice("activation", kActivations));
  if (op.has("quantize")) {
    const Fields quantize = op.object("quantize");
    linear.quantize.granularity =
        static_cast<InputQuantization::Granularity>(1 + quantize.choice("granularity", kInputGranularities));
    if (linear.quantize.granularity == InputQuantization::fixed) linear.quantize.scale = quantize.real("scale");
    if (quantize.has("limit")) linear.quantize.limit = quantize.real("limit");
  }
  return linear;
}

void check(const LinearOp& op, const Target& target) {
  checkActivations(op.input, "input", {bf16, f32, f8});
  checkShape(op.input, "input", op.input.rows, op.weight.columns);
  checkNorm(op.norm, op.weight.columns);
  checkScales(op.scales, op.weight);
  checkQuantization(op, target.traits);
  if (op.bias) checkVector(op.bias, "bias", op.weight.rows);
  checkActivations(op.output, "output", {op.input.dtype == f8 ? bf16 : op.input.dtype, f32, f8});
  checkShape(op.output, "output", op.input.rows, op.weight.rows / (op.gated ? 2 : 1));
  checkOutputScale(op.output, op.outputScale, target);
  checkApart(op.output, op.input, "input");
  if (!op.residual) return;
  require(op.output.dtype != f8, "an f8 output cannot have a residual");
  checkActivations(op.residual, "residual", {op.output.dtype});
  checkShape(op.residual, "residual", op.output.rows, op.output.columns);
  checkApart(op.output, op.residual, "residual");
}

AddBiasOp read(Tag<AddBiasOp>, const Fields& op, Views& views) {
  return {views.tensor(op, "tensor"), views.tensor(op, "bias")};
}

void check(const AddBiasOp& op, const Target&) {
  checkActivations(op.tensor, "tensor", {bf16, f32});
  checkVector(op.bias, "bias", op.tensor.columns);
}

}  // namespace octavo
