#include "core/ops/lookup.h"

#include "addon/checks.h"
#include "addon/views.h"

namespace octavo {

using enum DType;

EmbedOp read(Tag<EmbedOp>, const Fields& op, Views& views) {
  return {.history = views.tensor(op, "history"),
          .table = views.matrix(op, "table"),
          .firstToken = op.count("firstToken"),
          .gain = op.real("gain"),
          .positions = op.has("positions") ? views.matrix(op, "positions") : Matrix{},
          .output = views.tensor(op, "output"),
          .ahead = op.has("ahead") && op.flag("ahead")};
}

void check(const EmbedOp& op, const Target&) {
  checkType(op.history.dtype, "history", {i32});
  require(!isQuantized(op.table.dtype) && !isQuantized(op.positions.dtype),
          "a table has no scales, so it cannot be f8 or compressed");
  checkActivations(op.output, "output", {bf16, f32});
  checkShape(op.output, "output", op.output.rows, op.table.columns);
  require(!op.positions || op.positions.columns == op.table.columns, "positions and table differ in width");
}

RecordTokensOp read(Tag<RecordTokensOp>, const Fields& op, Views& views) { return {views.tensor(op, "history")}; }

void check(const RecordTokensOp& op, const Target&) { checkType(op.history.dtype, "history", {i32}); }

SelectOutputsOp read(Tag<SelectOutputsOp>, const Fields& op, Views& views) {
  return {views.tensor(op, "input"), views.tensor(op, "output")};
}

void check(const SelectOutputsOp& op, const Target&) {
  checkActivations(op.input, "input", {bf16, f32});
  checkActivations(op.output, "output", {op.input.dtype});
  checkShape(op.output, "output", op.output.rows, op.input.columns);
  checkApart(op.output, op.input, "input");
}

}  // namespace octavo
