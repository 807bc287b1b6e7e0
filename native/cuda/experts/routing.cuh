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

template <int kPerLane>
class Router {
 public:
  // The loads skip L1, since a kernel may route before it has waited.
  __device__ Router(const Routing& routing, const float* logits) : routing_(routing) {
    float biases[kPerLane];
    each([&](int i, int expert) {
      const bool present = expert < routing.experts;
      scores_[i] = present ? __ldcg(logits + expert) : -INFINITY;
      biases[i] = present && routing.bias ? routing.bias.row<float>(0)[expert] : 0;
    });
    if (routing.scores == Routing::softmax) {
      applySoftmax();
    } else {
      each([&](int i, int) { scores_[i] = sigmoid(scores_[i]); });
    }
    each([&](int i, int) { keys_[i] = sortable(scores_[i] + biases[i]); });
  }

  // Lane i gets the ith chosen expert. `scratch` is left holding every expert's score.
  __device__ int choose(RoutingScratch& scratch) const {
    uint32_t open[kPerLane];  // zero for an expert that cannot be chosen
    each([&](int i, int expert) { open[i] = expert < routing_.experts ? orderedBits(keys_[i]) : 0; });
    if (routing_.groups.kept < routing_.groups.count) {
      publish(keys_, scratch);
      const uint32_t kept = keptGroups(routing_, scratch);
      const Divisor size(Divisor(routing_.groups.count).divide(routing_.experts).x);
      each([&](int i, int expert) { open[i] *= kept >> size.divide(expert).x % kWarp & 1; });
    }
    publish(scores_, scratch);
    int mine = 0;
#pragma unroll 1
    for (int pick = 0; pick < routing_.chosen; pick++) {
      uint32_t best = 0;
      int first = 0;
      each([&](int i, int expert) { first = open[i] > best ? expert : first, best = max(best, open[i]); });
      const int chosen = __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? first : INT_MAX);
      each([&](int i, int expert) { open[i] = expert == chosen ? 0 : open[i]; });
      if (pick == lane()) mine = chosen;
    }
    return mine;
  }

 private:
  template <typename Visit>
  __device__ static void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPerLane; i++) visit(i, i * kWarp + lane());
  }

  __device__ static void publish(const float (&values)[kPerLane], RoutingScratch& scratch) {
    __syncwarp();
    each([&](int i, int expert) { scratch[expert] = values[i]; });
    __syncwarp();
  }

  __device__ void applySoftmax() {
    float largest = -INFINITY, sum = 0;
    each([&](int i, int) { largest = fmaxf(largest, scores_[i]); });
    largest = reduceLanes(largest, Largest{});
    each([&](int i, int) { sum += scores_[i] = fastExp2(kLog2E * (scores_[i] - largest)); });
    const float share = fastReciprocal(reduceLanes(sum, Sum{}));
    each([&](int i, int) { scores_[i] *= share; });
  }

  const Routing& routing_;
  float scores_[kPerLane], keys_[kPerLane];
};

// Lane i gets the row's ith pick. The lanes from op.picks() on get no member.
__device__ inline Pick route(const ExpertsOp& op, int row, RoutingScratch& scratch) {
  const Routing& routing = op.routing;
  const float* logits = op.logits.row<float>(row);
  const float sharedLogit = op.sharedLogit ? __ldcg(op.sharedLogit.row<float>(row)) : -INFINITY;
  const int expert = routing.experts <= 4 * kWarp ? Router<4>(routing, logits).choose(scratch)
                                                  : Router<kMostExperts / kWarp>(routing, logits).choose(scratch);
  const float score = lane() < routing.chosen ? scratch[expert] : 0;
  const float divisor = routing.normalize ? reduceLanes(score, Sum{}) + kScoreSumFloor : 1;
  if (lane() < routing.chosen) return {op.memberOf(expert), op.gain * routing.scale * __fdividef(score, divisor)};
  return {lane() < op.picks() ? op.routedCount : -1, op.sharedLogit ? op.gain * sigmoid(sharedLogit) : op.gain};
}

}  // namespace octavo::cuda::experts
