// Which experts a token goes to. A warp routes one token: lane l holds experts l, l + 32 and so on.
#pragma once

#include "core/ops/experts.h"
#include "cuda/experts/arithmetic.cuh"

namespace octavo::cuda::experts {

constexpr int kMostMembers = kMostExperts + 1;
constexpr int kMostPicks = kMostChosenExperts + 1;

struct Pick {
  int member;    // -1 if the op does not hold the expert
  float weight;  // with the op's gain
};

// A warp's shared memory.
using RoutingScratch = float[kMostExperts];

// NaN cannot be sorted. As the largest key it is chosen, and so reaches the output.
__device__ inline float sortable(float key) { return isnan(key) ? INFINITY : key; }

// In the keys' order, and never zero.
__device__ inline uint32_t orderedBits(float key) {
  const int bits = __float_as_int(key);
  return bits ^ (bits >> 31 | INT_MIN);
}

// Bit g says whether group g is kept. Lane g ranks it, starting at a key of its own to spread over the banks.
__device__ inline uint32_t keptGroups(const Routing& routing, const float* keys) {
  const int count = routing.groups.count, size = routing.experts / count, group = min(lane(), count - 1);
  float best = -INFINITY, second = -INFINITY;
#pragma unroll 4
  for (int i = 0, at = group % size; i < size; i++, at = at + 1 < size ? at + 1 : 0) {
    const float key = keys[group * size + at];
    second = fmaxf(second, fminf(best, key));
    best = fmaxf(best, key);
  }
  const float key = sortable(routing.groups.rankBy == ExpertGroups::bestTwo ? best + second : best);
  int rank = 0;
#pragma unroll 4
  for (int other = 0; other < count; other++) {
    const float otherKey = __shfl_sync(kAllLanes, key, other);
    rank += otherKey > key || (otherKey == key && other < group);
  }
  return __ballot_sync(kAllLanes, rank < routing.groups.kept);
}

// Calls visit(i, i · kWarp) for each of a lane's experts, which lies that far behind its first.
template <int kPerLane, typename Visit>
__device__ void eachExpert(Visit visit) {
#pragma unroll
  for (int i = 0; i < kPerLane; i++) visit(i, i * kWarp);
}

template <int kPerLane>
__device__ void publish(const float (&values)[kPerLane], RoutingScratch& scratch) {
  __syncwarp();
  eachExpert<kPerLane>([&](int i, int offset) { scratch[lane() + offset] = values[i]; });
  __syncwarp();
}

template <int kPerLane>
__device__ void applySoftmax(float (&scores)[kPerLane]) {
  float largest = -INFINITY, sum = 0;
  eachExpert<kPerLane>([&](int i, int) { largest = fmaxf(largest, scores[i]); });
  largest = reduceLanes(largest, Largest{});
  eachExpert<kPerLane>([&](int i, int) { sum += scores[i] = fastExp2(kLog2E * (scores[i] - largest)); });
  const float share = fastReciprocal(reduceLanes(sum, Sum{}));
  eachExpert<kPerLane>([&](int i, int) { scores[i] *= share; });
}

// Lane i gets the expert with the ith largest of `open`, which is zero for those that cannot be chosen.
template <int kPerLane>
__device__ int takeLargest(uint32_t (&open)[kPerLane], int count) {
  int mine = 0;
#pragma unroll 1
  for (int pick = 0; pick < count; pick++) {
    uint32_t best = 0;
    int first = 0;
    eachExpert<kPerLane>(
        [&](int i, int offset) { first = open[i] > best ? offset : first, best = max(best, open[i]); });
    const int chosen =
        __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? lane() + first : INT_MAX);
    eachExpert<kPerLane>([&](int i, int offset) { open[i] = offset == chosen - lane() ? 0 : open[i]; });
    if (pick == lane()) mine = chosen;
  }
  return mine;
}

// Lane i gets the ith chosen expert, and `scratch` every expert's score. The loads skip L1, since a kernel may route
// before it has waited.
template <int kPerLane>
__device__ int choose(const Routing& routing, const float* logits, RoutingScratch& scratch) {
  const auto each = [](auto visit) { eachExpert<kPerLane>(visit); };
  const int held = routing.experts - lane();
  const float* const biases = routing.bias.row<float>(0) + lane();
  float scores[kPerLane], keys[kPerLane];
  each([&](int i, int offset) {
    scores[i] = offset < held ? __ldcg(logits + lane() + offset) : -INFINITY;
    keys[i] = offset < held && routing.bias ? biases[offset] : 0;
  });
  if (routing.scores == Routing::softmax) {
    applySoftmax(scores);
  } else {
    each([&](int i, int) { scores[i] = sigmoid(scores[i]); });
  }
  each([&](int i, int) { keys[i] = sortable(keys[i] + scores[i]); });
  uint32_t allowed = ~0u;  // bit i is for the lane's ith expert
  if (routing.groups.kept < routing.groups.count) {
    publish(keys, scratch);
    const uint32_t kept = keptGroups(routing, scratch);
    const Divisor size(Divisor(routing.groups.count).divide(routing.experts).x);
    allowed = 0;
    each([&](int i, int offset) { allowed |= (kept >> size.divide(lane() + offset).x % kWarp & 1) << i; });
  }
  publish(scores, scratch);
  uint32_t open[kPerLane];
  each([&](int i, int offset) { open[i] = offset < held && allowed >> i & 1 ? orderedBits(keys[i]) : 0; });
  return takeLargest(open, routing.chosen);
}

// Lane i gets the row's ith pick. The lanes from op.picks() on get no member.
__device__ inline Pick route(const ExpertsOp& op, int row, RoutingScratch& scratch) {
  const Routing& routing = op.routing;
  const float* logits = op.logits.row<float>(row);
  const float sharedLogit = op.sharedLogit ? __ldcg(op.sharedLogit.row<float>(row)) : -INFINITY;
  const int expert = routing.experts <= 4 * kWarp ? choose<4>(routing, logits, scratch)
                                                  : choose<kMostExperts / kWarp>(routing, logits, scratch);
  const float score = lane() < routing.chosen ? scratch[expert] : 0;
  const float divisor = routing.normalize ? reduceLanes(score, Sum{}) + kScoreSumFloor : 1;
  if (lane() < routing.chosen) return {op.memberOf(expert), op.gain * routing.scale * __fdividef(score, divisor)};
  return {lane() < op.picks() ? op.routedCount : -1, op.sharedLogit ? op.gain * sigmoid(sharedLogit) : op.gain};
}

}  // namespace octavo::cuda::experts
