#include "core/ops/vector_fp8.h"

#include "addon/checks.h"
#include "addon/views.h"

namespace octavo {

using enum DType;

static VectorFp8Operands readOperands(const Fields& op, Views& views) {
  return {views.tensor(op, "values"), views.tensor(op, "codes"), views.tensor(op, "scales")};
}

QuantizeVectorsOp read(Tag<QuantizeVectorsOp>, const Fields& op, Views& views) { return {readOperands(op, views)}; }

DequantizeVectorsOp read(Tag<DequantizeVectorsOp>, const Fields& op, Views& views) { return {readOperands(op, views)}; }

void check(const VectorFp8Operands& op, const Target&) {
  checkActivations(op.values, "values", {f32, f16, bf16});
  checkActivations(op.codes, "codes", {f8});
  checkShape(op.codes, "codes", op.values.rows, op.values.columns);
  checkType(op.scales.dtype, "scales", {f32});
  checkShape(op.scales, "scales", op.values.rows, ceilDivide(op.values.columns, kScaleColumns));
  checkApart(op.values, op.codes, "codes");
  checkApart(op.values, op.scales, "scales");
  checkApart(op.codes, op.scales, "scales");
}

}  // namespace octavo
