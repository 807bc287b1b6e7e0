#include "core/ops/delta.h"

#include <bit>

#include "addon/checks.h"
#include "addon/views.h"

namespace octavo {

using enum DType;

DeltaOp read(Tag<DeltaOp>, const Fields& op, Views& views) {
  static constexpr const char* kGateActivations[] = {"silu", "sigmoid"};
  return {.keyHeads = op.count("keyHeads"),
          .heads = op.count("heads"),
          .headSize = op.count("headSize"),
          .queries = views.tensor(op, "queries"),
          .keys = views.tensor(op, "keys"),
          .values = views.tensor(op, "values"),
          .gate = views.tensor(op, "gate"),
          .beta = views.tensor(op, "beta"),
          .decay = views.tensor(op, "decay"),
          .convolution = views.tensor(op, "convolution"),
          .decayLog = views.tensor(op, "decayLog"),
          .decayBias = views.tensor(op, "decayBias"),
          .norm = views.optionalNorm(op, "norm"),
          .gateActivation = static_cast<DeltaOp::GateActivation>(op.choice("gateActivation", kGateActivations)),
          .states = views.tensor(op, "states"),
          .recentInputs = views.tensor(op, "recentInputs"),
          .deferred = views.tensor(op, "deferred"),
          .output = views.tensor(op, "output")};
}

void check(const DeltaOp& op, const Target&) {
  require(op.keyHeads > 0 && op.heads > 0 && op.heads % op.keyHeads == 0, op.heads, " heads cannot share ", op.keyHeads,
          " key heads evenly");
  require(op.headSize >= 16 && op.headSize <= 128 && std::has_single_bit(static_cast<unsigned>(op.headSize)),
          "headSize must be 16, 32, 64 or 128, not ", op.headSize);
  const int64_t keyColumns = int64_t{op.keyHeads} * op.headSize, columns = int64_t{op.heads} * op.headSize;
  checkActivations(op.output, "output", {bf16, f32});
  checkShape(op.output, "output", op.output.rows, columns);

  const auto checkInput = [&](const Tensor& input, const char* name, int64_t width, bool aligned = true) {
    checkType(input.dtype, name, {op.output.dtype});
    if (aligned) checkActivations(input, name, {input.dtype});
    checkShape(input, name, op.output.rows, width);
    checkApart(op.output, input, name);
  };
  checkInput(op.queries, "queries", keyColumns);
  checkInput(op.keys, "keys", keyColumns);
  checkInput(op.values, "values", columns);
  checkInput(op.gate, "gate", columns);
  checkInput(op.beta, "beta", op.heads, false);
  checkInput(op.decay, "decay", op.decaysByChannel() ? columns : op.heads, op.decaysByChannel());

  checkActivations(op.convolution, "convolution", {f32});
  checkShape(op.convolution, "convolution", kDeltaTaps, 2 * keyColumns + columns);
  checkVector(op.decayLog, "decayLog", op.heads);
  checkVector(op.decayBias, "decayBias", op.decay.columns);
  require(op.norm.kind == Norm::rms, "the heads take an RMS norm");
  checkNorm(op.norm, op.headSize);

  checkActivations(op.states, "states", {f32});
  checkShape(op.states, "states", op.states.rows, columns * op.headSize);
  checkActivations(op.recentInputs, "recentInputs", {op.output.dtype});
  checkShape(op.recentInputs, "recentInputs", op.states.rows, columns * kDeltaRecentRows * kDeltaParts);
  checkActivations(op.deferred, "deferred", {f32});
  checkShape(op.deferred, "deferred", op.states.rows, int64_t{op.heads} * deltaDeferredColumns(op.headSize));
}

}  // namespace octavo
