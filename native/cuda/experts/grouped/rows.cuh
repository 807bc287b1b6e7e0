// The passes before, between and after the two products.
#pragma once

#include "cuda/experts/grouped/layout.cuh"
#include "cuda/wide_load.cuh"

namespace octavo::cuda::experts {

constexpr int kRowWarps = 4;
constexpr int kRowThreads = kRowWarps * kWarp;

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

// A run in the inputs' type. The whole warp must make its runs, side by side, at once.
class NarrowedRun {
 public:
  __device__ NarrowedRun(const SlotInputs& inputs, const Values& values, float factor) : quantized_(inputs.scales) {
    const auto pair = [&](auto narrow, int i) -> uint32_t {
      return narrow(values[2 * i] * factor, values[2 * i + 1] * factor);
    };
    if (!quantized_) {
      words_ = {pair(packPair, 0), pair(packPair, 1), pair(packPair, 2), pair(packPair, 3)};
      return;
    }
    words_ = {pair(narrowPair, 0) | pair(narrowPair, 1) << 16, pair(narrowPair, 2) | pair(narrowPair, 3) << 16};
    if (inputs.forFp4) tradeForFp4();
  }

  // Where the `thread`th run of a slot goes.
  __device__ static uint8_t* placeOf(const SlotInputs& inputs, int slot, int thread) {
    const int fp4Column = thread / 16 * kScaleColumns + thread % 4 * 32 + takesOdd() * 16 + (thread & 8);
    return inputs.slabs.at(slot, inputs.forFp4 ? fp4Column : thread * kRun * inputs.valueBytes());
  }

  __device__ void store(uint8_t* target) const {
    if (quantized_) {
      *reinterpret_cast<uint2*>(target) = {words_[0], words_[1]};
    } else {
      *reinterpret_cast<PackedRun*>(target) = words_;
    }
  }

 private:
  __device__ static bool takesOdd() { return lane() & 4; }

  // In FP4's order (see placeForFp4), the even columns of two runs 32 apart are neighbours, and so are the odd ones.
  __device__ void tradeForFp4() {
    const uint32_t even = __byte_perm(words_[0], words_[1], 0x6420), odd = __byte_perm(words_[0], words_[1], 0x7531);
    const uint32_t received = __shfl_xor_sync(kAllLanes, takesOdd() ? even : odd, 4);
    words_ = {takesOdd() ? received : even, takesOdd() ? odd : received};
  }

  const bool quantized_;
  PackedRun words_;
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
  PackedRun token[kDispatchRuns] = {};
  eachRun(op.input.columns, [&](int run, int column) { token[run] = loadPacked(op.input.row<bf16>(row) + column); });
  const SlotPick pick(op, plan, row);
#pragma unroll
  for (int i = 0; i < kDispatchRuns * kRun; i++) {
    const float input = widened(token[i / kRun])[i % kRun];
    totals = {fmaf(input, input, totals.x), fmaxf(totals.y, fabsf(values[i / kRun][i % kRun] *= input))};
  }
  totals = reduceBlock(totals, [](float2 a, float2 b) { return float2{a.x + b.x, fmaxf(a.y, b.y)}; });
  float factor = rsqrtf(__fdividef(totals.x, op.input.columns) + op.norm.epsilon);
  factor *= quantizingFactor(inputs, totals.y * factor, [&](float scale) {
    if (threadIdx.x < kWarp && pick.slot >= 0) inputs.scales[pick.slot] = scale;
  });

  const NarrowedRun runs[kDispatchRuns] = {{inputs, values[0], factor}, {inputs, values[1], factor}};
  for (uint32_t left = __ballot_sync(kAllLanes, pick.slot >= 0); left; left &= left - 1) {
    uint8_t* const target =
        NarrowedRun::placeOf(inputs, __shfl_sync(kAllLanes, pick.slot, __ffs(left) - 1), threadIdx.x);
    const size_t step = inputs.slabs.distance(blockDim.x * kRun * inputs.valueBytes());
    eachRun(inputs.columns, [&](int run, int) { runs[run].store(target + run * step); });
  }
}

// A warp turns a slot of the first product's outputs into the second's inputs. The last slots come first, as L2 still
// has them. It measures the pieces of a row from the last to the first, which is then still in its registers.
static __global__ void __launch_bounds__(kRowThreads, 8)
    prepareInner(Plan plan, Slabs inner, int columns, SlotInputs inputs) {
  constexpr int kInFlight = 8, kWarpColumns = kWarp * kRun, kPieceColumns = kInFlight * kWarpColumns;
  letNextKernelStart();
  const int slots = __ldcg(&plan.totals->slots);
  awaitEarlierKernels();
  for (int slot = slots - 1 - blockIdx.x * kRowWarps - uniform(threadIdx.x / kWarp); slot >= 0;
       slot -= gridDim.x * kRowWarps) {
    PackedRun piece[kInFlight];
    const auto eachRun = [&](int first, auto visit) {
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        if (first + i * kWarpColumns >= inputs.columns) break;
        visit(piece[i], first + i * kWarpColumns);
      }
    };
    const uint8_t* const source = inner.at(slot, lane() * sizeof(PackedRun));
    const auto load = [&](PackedRun& run, int first) {
      run = {};
      if (first + lane() * kRun >= columns) return;
      run = loadWithNeighbours(reinterpret_cast<const PackedRun*>(source + inner.distance(first * sizeof(bf16))));
    };
    __nv_bfloat162 largest{};
#pragma unroll 1
    for (int first = (inputs.columns - 1) / kPieceColumns * kPieceColumns; first >= 0; first -= kPieceColumns) {
      eachRun(first, load);
      eachRun(first, [&](const PackedRun& run, int) {
#pragma unroll
        for (int i = 0; i < kRun / 2; i++)
          largest = __hmax2(largest, __habs2(reinterpret_cast<const __nv_bfloat162&>(run[i])));
      });
    }
    const float factor =
        quantizingFactor(inputs, __hmax(largest.x, largest.y), [&](float scale) { inputs.scales[slot] = scale; });
    uint8_t* const target = NarrowedRun::placeOf(inputs, slot, lane());
#pragma unroll 1
    for (int first = 0; first < inputs.columns; first += kPieceColumns) {
      if (first > 0) eachRun(first, load);
      eachRun(first, [&](const PackedRun& run, int column) {
        const NarrowedRun narrowed(inputs, widened(run), factor);
        if (column + lane() * kRun < inputs.columns)
          narrowed.store(target + inputs.slabs.distance(column * inputs.valueBytes()));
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
  Values sums = op.residual && inside ? widened(loadPacked(op.residual.row<bf16>(row) + column)) : Values{};
#pragma unroll 1
  for (int first = 0; first < op.picks(); first += kInFlight) {
    PackedRun terms[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const int slot = __shfl_sync(kAllLanes, pick.slot, first + i);
      if (slot >= 0 && inside) terms[i] = loadPacked(products.at(slot, column * sizeof(bf16)));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const float factor = __shfl_sync(kAllLanes, pick.weight, first + i);
      const Values term = widened(terms[i]);
#pragma unroll
      for (int j = 0; j < kRun; j++) sums[j] = fmaf(factor, term[j], sums[j]);
    }
  }
  if (inside) storeRun(op.output.row<bf16>(row) + column, sums);
}

}  // namespace octavo::cuda::experts
