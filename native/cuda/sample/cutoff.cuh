// Top-k without sorting: a radix search on each token's distance below the best logit.
#pragma once

#include "cuda/sample/candidate.cuh"

namespace octavo::cuda {

// Every cut keeps the tokens within some distance of the best, in nats after temperature.
struct Distance {
  float best, inverseTemperature;

  __device__ float operator()(float logit) const { return (best - logit) * inverseTemperature; }
};

// The next float below a positive one.
__device__ inline float justUnder(float distance) { return __int_as_float(__float_as_int(distance) - 1); }

constexpr int kBins = 2 * kTeamThreads;

// The first bin at which the running count reaches the target; what it lacked before that bin, and has over after it.
struct Crossing {
  int bin, lacking, surplus;
};

// A thread brings two neighbouring bins. If they never reach the target, the last one counts as doing so exactly.
__device__ inline Crossing findCrossing(int2 bins, int target) {
  __shared__ int warpTotals[kWarp];
  __shared__ Crossing crossing;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, bin = 2 * threadIdx.x;
  int through = bins.x + bins.y;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == kWarp - 1) warpTotals[warp] = through;
  __syncthreads();
  through += __reduce_add_sync(kAllLanes, lane < warp ? warpTotals[lane] : 0);
  const int between = through - bins.y, before = between - bins.x;
  if (before < target && target <= between) crossing = {bin, target - before, between - target};
  if (between < target && target <= through) crossing = {bin + 1, target - between, through - target};
  if (bin + 2 == kBins && through < target) crossing = {bin + 1, 0, 0};
  __syncthreads();
  return crossing;
}

// A distance within which at least `count` tokens lie: every warp has one, or every thread.
__device__ inline float boundOnNearest(Team& team, float threadsNearest, int count) {
  struct Farthest {
    unsigned bits = 0;  // distances are in the order of their bits

    __device__ Farthest ofWarp() const { return {__reduce_max_sync(kAllLanes, bits)}; }
  };
  if (count > team.size * kTeamThreads) return INFINITY;
  unsigned bits = __float_as_uint(fabsf(threadsNearest));
  if (count <= team.size * kTeamThreads / kWarp) bits = __reduce_min_sync(kAllLanes, bits);
  return __uint_as_float(team.reduce(Farthest{bits}).bits);
}

// Narrows `farthest` to the nearest `count` tokens. Those closer together than a millionth of it can count as tied.
__device__ inline float keepNearest(const Team& team, Logits logits, Distance distance, float farthest, int count) {
  // A power of two, so that steps and distances convert exactly. There are under kBins² steps to `farthest`.
  const float stepsPerNat = ldexpf(kBins * kBins / 2, -ilogbf(fmaxf(farthest, 1e-30f)));
  __shared__ int2 histograms[2][kTeamThreads];
  int firstStep = 0;
#pragma unroll 1
  for (int level = 0;; level++) {
    const int binSteps = level == 0 ? kBins : 1;
    histograms[level][threadIdx.x] = {};
    __syncthreads();
    team.forEach(logits, [&](int, float logit, float) {
      const unsigned step = static_cast<int>(distance(logit) * stepsPerNat) - firstStep;
      const unsigned bin = level == 0 ? step / kBins : step;
      if (distance(logit) <= farthest && bin < kBins) atomicAdd(&histograms[level][0].x + bin, 1);
    });
    team.synchronize();
    int2 counts{};
#pragma unroll
    for (int member = 0; member < kLargestTeam; member++) {
      const int2 theirs = member < team.size ? team.ofMember(histograms[level][threadIdx.x], member) : int2{};
      counts.x += theirs.x, counts.y += theirs.y;
    }
    const Crossing crossing = findCrossing(counts, count);
    firstStep += crossing.bin * binSteps, count = crossing.lacking;
    if (level == 1 || crossing.surplus == 0) return fminf(farthest, justUnder((firstStep + binSteps) / stepsPerNat));
  }
}

}  // namespace octavo::cuda
