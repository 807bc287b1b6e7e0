// Top-k and top-p without sorting: a radix search on each token's distance below the best logit.
#pragma once

#include "cuda/sample/team.cuh"

namespace octavo::cuda {

constexpr int kBins = 2 * kTeamThreads;
// In nats after temperature. No noise lifts a token from further down, and the mass there is below 1e-8.
constexpr float kFarthest = 32;
constexpr int kSteps = kBins * kBins;

// A token's distance, in steps of kFarthest / kSteps. Tokens less than a step apart can count as tied.
struct Distance {
  float best, inverseTemperature;

  __device__ float nats(float logit) const { return (best - logit) * inverseTemperature; }
  __device__ int steps(float logit) const {
    return static_cast<int>(fminf(nats(logit), kFarthest) * (kSteps / kFarthest));
  }
};

// The first bin at which the running total reaches the target, and what was still lacking before it.
struct Crossing {
  int bin = kBins;
  float lacking = 0;

  struct Earlier {
    __device__ Crossing operator()(Crossing a, Crossing b) const { return a.bin <= b.bin ? a : b; }
  };
};

// A thread brings two neighbouring bins. `target` is a share of the whole if `relative`.
__device__ inline Crossing findCrossing(float2 bins, float target, bool relative) {
  __shared__ float warpTotals[kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  float through = bins.x + bins.y;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == kWarp - 1) warpTotals[warp] = through;
  __syncthreads();
  through += reduceLanes(lane < warp ? warpTotals[lane] : 0, Sum{});
  if (relative) target *= reduceLanes(warpTotals[lane], Sum{});
  const float between = through - bins.y;
  Crossing mine;
  if (bins.y > 0 && through >= target) mine = {2 * static_cast<int>(threadIdx.x) + 1, target - between};
  if (bins.x > 0 && between >= target) mine = {2 * static_cast<int>(threadIdx.x), target - (between - bins.x)};
  return reduceBlock(mine, Crossing::Earlier{});
}

// Among tokens within `limit` steps, the distance at which `target` tokens, or that share of the mass, is reached.
__device__ inline int findCutoff(const Team& team, Logits logits, Distance distance, int limit, float target,
                                 bool byMass) {
  // Integer atomics are native and have no order. So mass is counted in fixed point, relative to the near edge
  // of its coarse bin, which keeps both the precision and a whole vocabulary within 32 bits.
  constexpr float kUnit = 8192, kBinNats = kFarthest / kBins;
  __shared__ uint2 histograms[2][kTeamThreads];
  int coarse = 0;
#pragma unroll 1
  for (int level = 0; level < 2; level++) {
    histograms[level][threadIdx.x] = {};
    __syncthreads();
    team.forEach(logits, [&](int, float logit) {
      const int steps = distance.steps(logit), bin = steps / kBins;
      if (steps > limit || (level == 1 && bin != coarse)) return;
      const unsigned weight = byMass ? __float2uint_rn(kUnit * __expf(bin * kBinNats - distance.nats(logit))) : 1;
      atomicAdd(&histograms[level][0].x + (level == 0 ? bin : steps % kBins), weight);
    });
    team.synchronize();
    uint2 counts{};
#pragma unroll
    for (int member = 0; member < kLargestTeam; member++) {
      const uint2 theirs = member < team.size ? team.ofMember(histograms[level][threadIdx.x], member) : uint2{};
      counts.x += theirs.x, counts.y += theirs.y;
    }
    const auto weightOf = [&](unsigned count, int bin) {
      return byMass ? count * __expf(-kBinNats * (level == 0 ? bin : coarse)) : static_cast<float>(count);
    };
    const Crossing crossing = findCrossing(
        {weightOf(counts.x, 2 * threadIdx.x), weightOf(counts.y, 2 * threadIdx.x + 1)}, target, byMass && level == 0);
    if (level == 1) return min(limit, coarse * kBins + min(crossing.bin, kBins - 1));
    coarse = crossing.bin, target = crossing.lacking;
  }
  return limit;
}

}  // namespace octavo::cuda
