#include "core/ops/collectives.h"

#include "addon/checks.h"
#include "addon/views.h"

namespace octavo {

using enum DType;

AllReduceOp read(Tag<AllReduceOp>, const Fields& op, Views& views) { return {views.tensor(op, "tensor")}; }

void check(const AllReduceOp& op, const Target& target) {
  require(target.ranks > 1, "the device has no group");
  checkActivations(op.tensor, "tensor", {bf16, f32});
  checkGapless(op.tensor, "tensor");
}

AllGatherOp read(Tag<AllGatherOp>, const Fields& op, Views& views) {
  return {views.tensor(op, "input"), views.tensor(op, "output")};
}

void check(const AllGatherOp& op, const Target& target) {
  require(target.ranks > 1, "the device has no group");
  checkActivations(op.input, "input", {f32});
  checkGapless(op.input, "input");
  checkActivations(op.output, "output", {f32});
  checkShape(op.output, "output", op.input.rows, int64_t{op.input.columns} * target.ranks);
  checkApart(op.output, op.input, "input");
}

}  // namespace octavo
