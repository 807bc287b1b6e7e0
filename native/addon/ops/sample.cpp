#include "core/ops/sample.h"

#include "addon/checks.h"
#include "addon/views.h"

namespace octavo {

using enum DType;

SampleOp read(Tag<SampleOp>, const Fields& op, Views& views) {
  return {views.tensor(op, "logits"), op.count("vocabulary"), views.tensor(op, "history")};
}

void check(const SampleOp& op, const Target&) {
  checkActivations(op.logits, "logits", {f32});
  require(op.vocabulary > 0 && op.vocabulary <= op.logits.columns, "a vocabulary of ", op.vocabulary, " does not fit ",
          op.logits.columns, " logits");
  checkType(op.history.dtype, "history", {i32});
}

}  // namespace octavo
