// The passes before, between and after the two products.
#pragma once

#include "cuda/experts/grouped/layout.cuh"

namespace octavo::cuda::experts {

constexpr int kRowWarps = 4;
constexpr int kRowThreads = kRowWarps * kWarp;
constexpr int kRun = 8;

using Values = Run<float, kRun>;

__device__ inline Values widened(const void* source) {
  const auto pairs = loadRun<kRun / 2>(static_cast<const uint32_t*>(source));
  Values values;
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    const float2 pair = unpackPair(pairs[i / 2]);
    values[i] = pair.x, values[i + 1] = pair.y;
  }
  return values;
}

// Lane i gets the slot of the row's ith pick, or -1, and its weight.
struct SlotPick {
  int slot = -1;
  float weight = 0;

  __device__ SlotPick(const ExpertsOp& op, const Plan& plan, int row) {
    if (lane() >= op.picks()) return;
    const auto [pick, rank] = plan.picks[row * op.picks() + lane()];
    if (pick.member >= 0) slot = plan.firstSlots[pick.member] + rank, weight = pick.weight;
  }
};

// The whole warp must call. Returns what the row must be multiplied by, and gives its scale to `keep`.
template <typename Keep>
__device__ float quantizingFactor(const SlotInputs& inputs, float laneLargest, Keep keep) {
  if (!inputs.scales) return 1;
  const float scale = fmaxf(reduceLanes(laneLargest, Largest{}), kSmallestInputMagnitude) * (1 / kFp8Max);
  keep(scale);
  return fastReciprocal(scale);
}

// A run in the inputs' type, ready for any number of slots.
class NarrowedRun {
 public:
  __device__ NarrowedRun(const SlotInputs& inputs, Values values, float factor) : inputs_(inputs) {
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      const float low = values[i] * factor, high = values[i + 1] * factor;
      pairs_[i / 2] = inputs.scales ? narrowPair(low, high) : packPair(low, high);
    }
  }

  __device__ void store(int slot, int column) const {
    if (inputs_.scales) {
      *reinterpret_cast<uint2*>(inputs_.slabs.at(slot, column)) = {pairs_[0] | pairs_[1] << 16,
                                                                   pairs_[2] | pairs_[3] << 16};
    } else {
      *reinterpret_cast<Run<uint32_t, 4>*>(inputs_.slabs.at(slot, column * sizeof(bf16))) = pairs_;
    }
  }

 private:
  const SlotInputs& inputs_;
  Run<uint32_t, 4> pairs_;
};

// A block normalises a token and copies it to each of its slots.
static __global__ void __launch_bounds__(kRowThreads)
    dispatchTokens(const __grid_constant__ ExpertsOp op, const Step* step, Plan plan, SlotInputs inputs) {
  const int row = blockIdx.x, columns = op.input.columns;
  const bool live = row < step->tokens;
  if (row == 0) prefetchVector(op.norm.weight);
  awaitEarlierKernels();
  letNextKernelStart();  // no earlier, as it reads the plan at once
  if (!live) return;
  const SlotPick pick(op, plan, row);
  float squares = 0, largest = 0;
  const auto weighted = [&](int column) {
    Values values = widened(op.input.row<bf16>(row) + column);
    const Values weights = loadRun<kRun>(op.norm.weight.row<float>(0) + column);
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      squares = fmaf(values[i], values[i], squares);
      values[i] *= weights[i];
      largest = fmaxf(largest, fabsf(values[i]));
    }
    return values;
  };
#pragma unroll 4
  for (int column = threadIdx.x * kRun; column < columns; column += kRowThreads * kRun) weighted(column);
  const float2 totals =
      reduceBlock(float2{squares, largest}, [](float2 a, float2 b) { return float2{a.x + b.x, fmaxf(a.y, b.y)}; });
  float factor = rsqrtf(__fdividef(totals.x, columns) + op.norm.epsilon);
  factor *= quantizingFactor(inputs, totals.y * factor, [&](float scale) {
    if (threadIdx.x < kWarp && pick.slot >= 0) inputs.scales[pick.slot] = scale;
  });

  const uint32_t held = __ballot_sync(kAllLanes, pick.slot >= 0);
  for (int first = 0; held && first < inputs.columns; first += kRowThreads * kRun) {
    const int column = first + threadIdx.x * kRun;
    const NarrowedRun run(inputs, column < columns ? weighted(column) : Values{}, factor);
    for (uint32_t left = held; left; left &= left - 1) {
      const int slot = __shfl_sync(kAllLanes, pick.slot, __ffs(left) - 1);
      if (column < inputs.columns) run.store(slot, column);
    }
  }
}

// A warp turns a slot of the first product's outputs into the second's inputs.
static __global__ void __launch_bounds__(kRowThreads)
    prepareInner(Plan plan, Slabs inner, int columns, SlotInputs inputs) {
  letNextKernelStart();
  const int slots = __ldcg(&plan.totals->slots);
  awaitEarlierKernels();
  for (int slot = blockIdx.x * kRowWarps + threadIdx.x / kWarp; slot < slots; slot += gridDim.x * kRowWarps) {
    const auto load = [&](int column) {
      return column < columns ? widened(inner.at(slot, column * sizeof(bf16))) : Values{};
    };
    float largest = 0;
#pragma unroll 4
    for (int column = lane() * kRun; column < columns; column += kWarp * kRun) {
      const Values values = load(column);
#pragma unroll
      for (int i = 0; i < kRun; i++) largest = fmaxf(largest, fabsf(values[i]));
    }
    const float factor = quantizingFactor(inputs, largest, [&](float scale) { inputs.scales[slot] = scale; });
#pragma unroll 4
    for (int column = lane() * kRun; column < inputs.columns; column += kWarp * kRun) {
      NarrowedRun(inputs, load(column), factor).store(slot, column);
    }
  }
}

// A thread adds up a run of one token's products, in the order of its picks.
static __global__ void __launch_bounds__(kRowThreads)
    combineProducts(const __grid_constant__ ExpertsOp op, const Step* step, Plan plan, Slabs products,
                    const float* scales) {
  constexpr int kInFlight = 4;
  letNextKernelStart();
  const int blocksPerRow = ceilDivide(op.output.columns, kRowThreads * kRun), row = blockIdx.x / blocksPerRow;
  const int column = (blockIdx.x % blocksPerRow * kRowThreads + threadIdx.x) * kRun;
  const bool live = row < step->tokens, inside = column < op.output.columns;
  awaitEarlierKernels();
  if (!live) return;
  Values sums = op.residual && inside ? widened(op.residual.row<bf16>(row) + column) : Values{};
  const SlotPick pick(op, plan, row);
  const float weight = pick.weight * (scales && pick.slot >= 0 ? scales[pick.slot] : 1);
#pragma unroll 2
  for (int first = 0; first < op.picks(); first += kInFlight) {
    Run<uint32_t, 4> terms[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const int slot = __shfl_sync(kAllLanes, pick.slot, first + i);
      if (slot >= 0 && inside)
        terms[i] = loadRun<4>(reinterpret_cast<uint32_t*>(products.at(slot, column * sizeof(bf16))));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const float factor = __shfl_sync(kAllLanes, weight, first + i);
      const Values term = widened(&terms[i]);
#pragma unroll
      for (int j = 0; j < kRun; j++) sums[j] = fmaf(factor, term[j], sums[j]);
    }
  }
  if (inside) storeRun(op.output.row<bf16>(row) + column, sums);
}

}  // namespace octavo::cuda::experts
