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

__device__ inline float magnitudeOf(const Values& values) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kRun; i++) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

// Lane i gets the slot of the row's ith pick, or -1, and its weight. The loads skip L1, and so may come before a wait.
struct SlotPick {
  int slot = -1;
  float weight = 0;

  __device__ SlotPick(const ExpertsOp& op, const Plan& plan, int row) {
    if (lane() >= op.picks()) return;
    const PlacedPick& placed = plan.picks[row * op.picks() + lane()];
    const int member = __ldcg(&placed.pick.member), rank = __ldcg(&placed.rank);
    const float heldWeight = __ldcg(&placed.pick.weight);
    if (member >= 0) slot = __ldcg(plan.firstSlots + member) + rank, weight = heldWeight;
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

constexpr int kDispatchRuns = 2;
constexpr int kMostDispatchThreads = 1024;

// A block normalises a token in its registers, and copies it to each of its slots.
static __global__ void __launch_bounds__(kMostDispatchThreads)
    dispatchTokens(const __grid_constant__ ExpertsOp op, const Step* step, Plan plan, SlotInputs inputs) {
  const int row = blockIdx.x;
  const bool live = row < step->tokens;
  const auto eachRun = [&](int columns, auto visit) {
#pragma unroll
    for (int run = 0; run < kDispatchRuns; run++) {
      if (const int column = (run * blockDim.x + threadIdx.x) * kRun; column < columns) visit(run, column);
    }
  };
  Values values[kDispatchRuns] = {};
  eachRun(op.input.columns,
          [&](int run, int column) { values[run] = loadRun<kRun>(op.norm.weight.row<float>(0) + column); });
  awaitEarlierKernels();
  letNextKernelStart();  // no earlier, as it reads the plan at once
  if (!live) return;
  float2 totals{};  // the sum of squares, and the largest magnitude
  Run<uint32_t, 4> token[kDispatchRuns] = {};
  eachRun(op.input.columns, [&](int run, int column) {
    token[run] = loadRun<4>(reinterpret_cast<const uint32_t*>(op.input.row<bf16>(row) + column));
  });
  const SlotPick pick(op, plan, row);
#pragma unroll
  for (int i = 0; i < kDispatchRuns * kRun; i++) {
    const float input = widened(&token[i / kRun])[i % kRun];
    totals = {fmaf(input, input, totals.x), fmaxf(totals.y, fabsf(values[i / kRun][i % kRun] *= input))};
  }
  totals = reduceBlock(totals, [](float2 a, float2 b) { return float2{a.x + b.x, fmaxf(a.y, b.y)}; });
  float factor = rsqrtf(__fdividef(totals.x, op.input.columns) + op.norm.epsilon);
  factor *= quantizingFactor(inputs, totals.y * factor, [&](float scale) {
    if (threadIdx.x < kWarp && pick.slot >= 0) inputs.scales[pick.slot] = scale;
  });

  const NarrowedRun runs[kDispatchRuns] = {{inputs, values[0], factor}, {inputs, values[1], factor}};
  for (uint32_t left = __ballot_sync(kAllLanes, pick.slot >= 0); left; left &= left - 1) {
    const int slot = __shfl_sync(kAllLanes, pick.slot, __ffs(left) - 1);
    eachRun(inputs.columns, [&](int run, int column) { runs[run].store(slot, column); });
  }
}

// A warp turns a slot of the first product's outputs into the second's inputs. It measures the pieces of a row
// from the last to the first, which is then still in its registers.
static __global__ void __launch_bounds__(kRowThreads, 8)
    prepareInner(Plan plan, Slabs inner, int columns, SlotInputs inputs) {
  constexpr int kInFlight = 4, kPieceColumns = kInFlight * kWarp * kRun;
  letNextKernelStart();
  const int slots = __ldcg(&plan.totals->slots);
  awaitEarlierKernels();
  for (int slot = blockIdx.x * kRowWarps + threadIdx.x / kWarp; slot < slots; slot += gridDim.x * kRowWarps) {
    Run<uint32_t, 4> piece[kInFlight];
    const auto eachRun = [&](int first, auto visit) {
#pragma unroll
      for (int i = 0; i < kInFlight; i++) visit(piece[i], first + (i * kWarp + lane()) * kRun);
    };
    const auto load = [&](auto& run, int column) {
      run = {};
      if (column < columns) run = loadRun<4>(reinterpret_cast<uint32_t*>(inner.at(slot, column * sizeof(bf16))));
    };
    float largest = 0;
#pragma unroll 1
    for (int first = (inputs.columns - 1) / kPieceColumns * kPieceColumns; first >= 0; first -= kPieceColumns) {
      eachRun(first, load);
      eachRun(first, [&](const auto& run, int) { largest = fmaxf(largest, magnitudeOf(widened(&run))); });
    }
    const float factor = quantizingFactor(inputs, largest, [&](float scale) { inputs.scales[slot] = scale; });
#pragma unroll 1
    for (int first = 0; first < inputs.columns; first += kPieceColumns) {
      if (first > 0) eachRun(first, load);
      eachRun(first, [&](const auto& run, int column) {
        if (column < inputs.columns) NarrowedRun(inputs, widened(&run), factor).store(slot, column);
      });
    }
  }
}

// A thread adds up a run of one token's products, in the order of its picks.
static __global__ void __launch_bounds__(kRowThreads, 8)
    combineProducts(const __grid_constant__ ExpertsOp op, const Step* step, Plan plan, Slabs products) {
  constexpr int kInFlight = 8;
  letNextKernelStart();
  const int blocksPerRow = ceilDivide(op.output.columns, kRowThreads * kRun), row = blockIdx.x / blocksPerRow;
  const int column = (blockIdx.x % blocksPerRow * kRowThreads + threadIdx.x) * kRun;
  const bool live = row < step->tokens, inside = column < op.output.columns;
  if (!live) return awaitEarlierKernels();
  const SlotPick pick(op, plan, row);
  awaitEarlierKernels();
  Values sums = op.residual && inside ? widened(op.residual.row<bf16>(row) + column) : Values{};
#pragma unroll 1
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
      const float factor = __shfl_sync(kAllLanes, pick.weight, first + i);
      const Values term = widened(&terms[i]);
#pragma unroll
      for (int j = 0; j < kRun; j++) sums[j] = fmaf(factor, term[j], sums[j]);
    }
  }
  if (inside) storeRun(op.output.row<bf16>(row) + column, sums);
}

}  // namespace octavo::cuda::experts
