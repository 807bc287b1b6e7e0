// Mirrors src/program/ops/experts.ts.
#pragma once

#include "core/ops/linear.h"

namespace octavo {

constexpr int kMostExperts = 512;
constexpr int kMostChosenExperts = 16;
constexpr int kMostExpertGroups = 32;
constexpr int kExpertRowMultiple = 128;
// Added to the sum of the chosen scores, which may all be zero.
constexpr float kScoreSumFloor = 1e-20f;

struct ExpertGroups {
  int count = 1;
  int kept = 1;
  enum RankBy { best, bestTwo } rankBy = best;
};

struct Routing {
  int experts;
  int chosen;
  enum Scores { softmax, sigmoid } scores;
  Tensor bias;
  ExpertGroups groups;
  bool normalize;
  float scale;
};

struct ExpertStack {
  Matrix weight;
  WeightScales scales;
};

struct ExpertsOp {
  static constexpr const char* kName = "experts";
  Tensor input;
  Norm norm;
  Tensor logits;
  Routing routing;
  int firstExpert;
  int routedCount;
  bool shared;
  Tensor sharedLogit;
  ExpertStack gateUp;
  ExpertStack down;
  bool quantize;
  float gain;
  Tensor residual;
  Tensor output;

  // The experts in the stacks are its members.
  OCTAVO_SHARED int members() const { return routedCount + shared; }
  // -1 for an expert that another op holds.
  OCTAVO_SHARED int memberOf(int expert) const {
    return expert >= firstExpert && expert < firstExpert + routedCount ? expert - firstExpert : -1;
  }
  // A token picks its chosen experts, then the shared one.
  OCTAVO_SHARED int picks() const { return routing.chosen + shared; }
  OCTAVO_SHARED int gateUpRows() const { return roundUp(2 * down.weight.columns, kExpertRowMultiple); }
  OCTAVO_SHARED int downRows() const { return roundUp(input.columns, kExpertRowMultiple); }
};

}  // namespace octavo
