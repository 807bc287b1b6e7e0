#include "core/ops/draft.h"

#include "addon/checks.h"
#include "addon/views.h"

namespace octavo {

using enum DType;

constexpr const char* kRouteNames[] = {"across", "keep", "recall"};

LookUpDraftsOp read(Tag<LookUpDraftsOp>, const Fields& op, Views& views) {
  return {views.tensor(op, "history"), op.count("count")};
}

void check(const LookUpDraftsOp& op, const Target&) {
  checkType(op.history.dtype, "history", {i32});
  require(op.count <= kMaxDrafts, "count must be at most ", kMaxDrafts);
}

CopyRowsOp read(Tag<CopyRowsOp>, const Fields& op, Views& views) {
  return {static_cast<CopyRowsOp::Route>(op.choice("route", kRouteNames)), views.tensor(op, "input"),
          views.optionalNorm(op, "norm"), views.tensor(op, "output")};
}

void check(const CopyRowsOp& op, const Target&) {
  checkActivations(op.input, "input", {bf16, f32});
  checkActivations(op.output, "output", {op.input.dtype});
  checkShape(op.output, "output", op.output.rows, op.input.columns);
  checkApart(op.output, op.input, "input");
  require(op.norm.kind != Norm::layer, "the norm must be an RMS norm");
  checkNorm(op.norm, op.input.columns);
}

SpreadLogitsOp read(Tag<SpreadLogitsOp>, const Fields& op, Views& views) {
  return {views.tensor(op, "input"), views.tensor(op, "sources"), views.tensor(op, "output")};
}

void check(const SpreadLogitsOp& op, const Target&) {
  checkActivations(op.input, "input", {f32});
  checkActivations(op.output, "output", {f32});
  checkType(op.sources.dtype, "sources", {i32});
  checkShape(op.sources, "sources", 1, op.output.columns);
  checkApart(op.output, op.input, "input");
}

}  // namespace octavo
