#include "core/ops/experts.h"

#include "addon/checks.h"
#include "addon/ops/weights.h"

namespace octavo {

using enum DType;

namespace {

constexpr const char* kScores[] = {"softmax", "sigmoid"};
constexpr const char* kGroupRankings[] = {"best", "bestTwo"};

ExpertGroups readGroups(const Fields& groups) {
  return {groups.count("count"), groups.count("kept"),
          static_cast<ExpertGroups::RankBy>(groups.choice("rankBy", kGroupRankings))};
}

Routing readRouting(const Fields& routing, Views& views) {
  return {.experts = routing.count("experts"),
          .chosen = routing.count("chosen"),
          .scores = static_cast<Routing::Scores>(routing.choice("scores", kScores)),
          .bias = views.optionalTensor(routing, "bias"),
          .groups = routing.has("groups") ? readGroups(routing.object("groups")) : ExpertGroups{},
          .normalize = routing.flag("normalize"),
          .scale = routing.real("scale")};
}

ExpertStack readStack(const Fields& stack, Views& views) {
  return {views.matrix(stack, "weight"), readScales(stack, views)};
}

void checkRouting(const Routing& routing) {
  const auto [count, kept, rankBy] = routing.groups;
  require(routing.experts > 0 && routing.experts <= kMostExperts, "there must be 1 to ", kMostExperts, " experts");
  require(kept > 0 && kept <= count && count <= kMostExpertGroups && routing.experts % count == 0, routing.experts,
          " experts cannot form ", count, " groups of which ", kept, " are kept");
  const int groupSize = routing.experts / count;
  require(rankBy == ExpertGroups::best || groupSize > 1, "a group of one expert has no best two");
  const int most = std::min(kMostChosenExperts, kept * groupSize);
  require(routing.chosen > 0 && routing.chosen <= most, "a token must choose 1 to ", most, " experts");
  if (routing.bias) checkVector(routing.bias, "the routing's bias", routing.experts);
}

void checkStack(const ExpertStack& stack, const char* name, int64_t rows) {
  require(stack.weight.rows == rows, name, " has ", stack.weight.rows, " rows, expected ", rows);
  checkScales(stack.scales, stack.weight);
}

void checkLogits(const ExpertsOp& op, const Tensor& logits, const char* name, int columns) {
  checkActivations(logits, name, {f32});
  checkShape(logits, name, op.input.rows, columns);
  checkApart(op.output, logits, name);
}

}  // namespace

ExpertsOp read(Tag<ExpertsOp>, const Fields& op, Views& views) {
  return {.input = views.tensor(op, "input"),
          .norm = views.optionalNorm(op, "norm"),
          .logits = views.tensor(op, "logits"),
          .routing = readRouting(op.object("routing"), views),
          .firstExpert = op.count("firstExpert"),
          .routedCount = op.count("routedCount"),
          .shared = op.flag("shared"),
          .sharedLogit = views.optionalTensor(op, "sharedLogit"),
          .gateUp = readStack(op.object("gateUp"), views),
          .down = readStack(op.object("down"), views),
          .quantize = op.flag("quantize"),
          .gain = op.real("gain"),
          .residual = views.optionalTensor(op, "residual"),
          .output = views.tensor(op, "output")};
}

void check(const ExpertsOp& op, const Target& target) {
  checkActivations(op.input, "input", {bf16, f32});
  checkShape(op.input, "input", op.input.rows, op.gateUp.weight.columns);
  require(op.norm.kind == Norm::rms, "experts need an RMS norm");
  checkNorm(op.norm, op.input.columns);
  checkRouting(op.routing);
  checkLogits(op, op.logits, "logits", op.routing.experts);
  require(op.firstExpert + op.routedCount <= op.routing.experts, op.routedCount, " experts from ", op.firstExpert,
          " are not among the routing's ", op.routing.experts);
  require(op.shared || !op.sharedLogit, "sharedLogit needs a shared expert");
  if (op.sharedLogit) checkLogits(op, op.sharedLogit, "sharedLogit", 1);
  checkStack(op.gateUp, "gateUp", int64_t{op.members()} * op.gateUpRows());
  checkStack(op.down, "down", int64_t{op.members()} * op.downRows());
  require(!op.quantize || target.traits.fp8Activations, "this device cannot quantise activations");
  checkActivations(op.output, "output", {op.input.dtype});
  checkShape(op.output, "output", op.input.rows, op.input.columns);
  checkApart(op.output, op.input, "input");
  if (!op.residual) return;
  checkActivations(op.residual, "residual", {op.output.dtype});
  checkShape(op.residual, "residual", op.output.rows, op.output.columns);
  checkApart(op.output, op.residual, "residual");
}

}  // namespace octavo
