// Routes the tokens, and counts each member's picks. The last block to finish turns the counts into batches.
#pragma once

#include "cuda/experts/grouped/layout.cuh"

namespace octavo::cuda::experts {

constexpr int kPlannerWarps = 8;
constexpr int kPlannerThreads = kPlannerWarps * kWarp;

// Atomics on one cache line take turns.
struct alignas(128) Counter {
  int value;
};

struct Counters {
  Counter finishedBlocks, picks[kMostMembers];
};
static_assert(sizeof(Counters) <= kCounterBytes);

__device__ inline Totals operator+(Totals a, Totals b) { return {a.batches + b.batches, a.slots + b.slots}; }

// Returns `totals` plus what the threads before this one have, and adds the whole block's to `totals`.
__device__ inline Totals scanBlock(Totals own, Totals& totals) {
  __shared__ Totals warps[kPlannerWarps];
  Totals upToHere = own;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Totals earlier{__shfl_up_sync(kAllLanes, upToHere.batches, distance),
                         __shfl_up_sync(kAllLanes, upToHere.slots, distance)};
    if (lane() >= distance) upToHere = upToHere + earlier;
  }
  __syncthreads();  // the last scan has been read
  if (lane() == kWarp - 1) warps[threadIdx.x / kWarp] = upToHere;
  __syncthreads();
  Totals before{upToHere.batches - own.batches, upToHere.slots - own.slots};
#pragma unroll
  for (int warp = 0; warp < kPlannerWarps; warp++) {
    if (warp == threadIdx.x / kWarp) before = before + totals;
    totals = totals + warps[warp];
  }
  return before;
}

// A member's batches are about equal.
__device__ inline void cutIntoBatches(int members, Counters& counters, const Plan& plan) {
  Totals totals{};
  for (int first = 0; first < members; first += kPlannerThreads) {
    const int member = first + threadIdx.x;
    const int count = member < members ? atomicExch(&counters.picks[member].value, 0) : 0;
    const int batches = ceilDivide(count, plan.batchSlots);
    const Totals before = scanBlock({batches, roundUp(count, kSlotMultiple)}, totals);
    if (count == 0) continue;
    plan.firstSlots[member] = before.slots;
    const int size = roundUp(ceilDivide(count, batches), kBatchMultiple);
    for (int i = 0; i < batches; i++) {
      plan.batches[before.batches + i] = {member, before.slots + i * size, min(size, count - i * size), batches == 1};
    }
  }
  if (threadIdx.x == 0) *plan.totals = totals, counters.finishedBlocks.value = 0;
}

// A warp a token.
static __global__ void __launch_bounds__(kPlannerThreads)
    planBatches(const __grid_constant__ ExpertsOp op, const Step* step, Counters* counters, Plan plan) {
  __shared__ RoutingScratch scratch[kPlannerWarps];
  letNextKernelStart();
  const int warp = threadIdx.x / kWarp, row = blockIdx.x * kPlannerWarps + warp;
  const bool live = row < step->tokens;
  prefetchVector(op.routing.bias);
  awaitEarlierKernels();
  const Pick pick = live ? route(op, row, scratch[warp]) : Pick{-1};
  const int rank = pick.member >= 0 ? atomicAdd(&counters->picks[pick.member].value, 1) : 0;
  // This waits for the ranks, so the block's picks have been counted before it says that it has finished.
  __syncthreads_or(rank < 0);
  const bool last = threadIdx.x == 0 && atomicAdd(&counters->finishedBlocks.value, 1) == gridDim.x - 1;
  if (live && lane() < op.picks()) plan.picks[row * op.picks() + lane()] = {pick, rank};
  if (__syncthreads_or(last)) cutIntoBatches(op.members(), *counters, plan);
}

}  // namespace octavo::cuda::experts
