#include "cpu/kernels/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace octavo::cpu::OCTAVO_ISA {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

void score(const Routing& routing, std::span<const float> logits, float* scores) {
  if (routing.scores == Routing::sigmoid) return void(std::ranges::transform(logits, scores, sigmoid));
  const float largest = std::ranges::max(logits);
  std::ranges::transform(logits, scores, [&](float logit) { return std::exp(logit - largest); });
  const float sum = std::accumulate(scores, scores + logits.size(), 0.f);
  for (float& share : std::span(scores, logits.size())) share /= sum;
}

// NaN cannot be sorted. As the largest key it is chosen, and so reaches the output.
float sortable(float key) { return std::isnan(key) ? INFINITY : key; }

// Moves the indices of the `count` largest keys to the front, in order.
void putBestFirst(std::span<int> indices, int count, const float* keys) {
  std::ranges::partial_sort(indices, indices.begin() + count,
                            [keys](int a, int b) { return keys[a] > keys[b] || (keys[a] == keys[b] && a < b); });
}

// The experts of the groups that are kept.
std::span<int> listCandidates(const Routing& routing, const float* keys, int* experts) {
  const auto [count, kept, rankBy] = routing.groups;
  const int size = routing.experts / count;
  int groups[kMostExpertGroups];
  std::iota(groups, groups + count, 0);
  if (kept < count) {
    float groupKeys[kMostExpertGroups];
    for (int group = 0; group < count; ++group) {
      float best = -INFINITY, second = -INFINITY;
      for (const float key : std::span(keys + group * size, size)) {
        second = std::max(second, std::min(best, key));
        best = std::max(best, key);
      }
      groupKeys[group] = sortable(rankBy == ExpertGroups::bestTwo ? best + second : best);
    }
    putBestFirst(std::span(groups, count), kept, groupKeys);
  }
  for (int i = 0; i < kept; ++i) std::iota(experts + i * size, experts + (i + 1) * size, groups[i] * size);
  return std::span(experts, kept * size);
}

}  // namespace

void route(const ExpertsOp& op, int row, Pick* picks) {
  const Routing& routing = op.routing;
  float scores[kMostExperts], keys[kMostExperts];
  score(routing, std::span(op.logits.row<float>(row), routing.experts), scores);
  for (int expert = 0; expert < routing.experts; ++expert) {
    keys[expert] = sortable(scores[expert] + (routing.bias ? routing.bias.row<float>(0)[expert] : 0));
  }
  int experts[kMostExperts];
  putBestFirst(listCandidates(routing, keys, experts), routing.chosen, keys);

  float sum = 0;
  for (int i = 0; i < routing.chosen; ++i) sum += scores[experts[i]];
  const float factor = op.gain * routing.scale / (routing.normalize ? sum + kScoreSumFloor : 1);
  for (int i = 0; i < routing.chosen; ++i) picks[i] = {op.memberOf(experts[i]), row, scores[experts[i]] * factor};
  if (!op.shared) return;
  const float gate = op.sharedLogit ? sigmoid(*op.sharedLogit.row<float>(row)) : 1;
  picks[routing.chosen] = {op.routedCount, row, op.gain * gate};
}

}  // namespace octavo::cpu::OCTAVO_ISA
