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

// How a member's picks are cut into batches, which are about equal.
struct Cut {
  int picks = 0, batches = 0, batchSlots = 0;

  Cut() = default;
  __device__ Cut(int picks, int mostSlots)
      : picks(picks),
        batches(ceilDivide(picks, mostSlots)),
        batchSlots(roundUp(ceilDivide(picks, batches), kBatchMultiple)) {}

  __device__ int widthClass() const { return (kWidestBatch - batchSlots) / kBatchMultiple; }
};

// Members with wider batches come first. Blocks that take turns at the tiles then get equal shares of each width.
__device__ inline void cutIntoBatches(int members, Counters& counters, const Plan& plan) {
  constexpr int kClasses = kWidestBatch / kBatchMultiple, kMembersEach = ceilDivide(kMostMembers, kPlannerThreads);
  __shared__ Totals classes[kClasses];
  if (threadIdx.x < kClasses) classes[threadIdx.x] = {};
  int picks[kMembersEach];
  const auto eachMember = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kMembersEach; i++) {
      if (const int member = i * kPlannerThreads + threadIdx.x; member < members) visit(i, member);
    }
  };
  eachMember([&](int i, int member) { picks[i] = atomicExch(&counters.picks[member].value, 0); });
  __syncthreads();
  Cut cuts[kMembersEach];
  Totals inClass[kMembersEach];
  eachMember([&](int i, int) {
    if (picks[i] == 0) return;
    const Cut& cut = cuts[i] = {picks[i], plan.batchSlots};
    Totals& totals = classes[cut.widthClass()];
    inClass[i] = {atomicAdd(&totals.batches, cut.batches), atomicAdd(&totals.slots, roundUp(cut.picks, kSlotMultiple))};
  });
  __syncthreads();
  const auto plusClassesBefore = [&](Totals totals, int end) {
#pragma unroll
    for (int i = 0; i < kClasses; i++) {
      if (i < end) totals = {totals.batches + classes[i].batches, totals.slots + classes[i].slots};
    }
    return totals;
  };
  eachMember([&](int i, int member) {
    const Cut& cut = cuts[i];
    if (cut.picks == 0) return;
    const Totals before = plusClassesBefore(inClass[i], cut.widthClass());
    plan.firstSlots[member] = before.slots;
#pragma unroll 1
    for (int batch = 0, done = 0; batch < cut.batches; batch++, done += cut.batchSlots) {
      plan.batches[before.batches + batch] = {member, before.slots + done, min(cut.batchSlots, cut.picks - done),
                                              cut.batches == 1};
    }
  });
  if (threadIdx.x == 0) *plan.totals = plusClassesBefore({}, kClasses), counters.finishedBlocks.value = 0;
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
