// How a consumer warpgroup goes along K, for each kind of weights.
#pragma once

#include "cuda/linear/warpgroup/shape.cuh"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda {

template <typename Weight, int kGroups, int kTokens>
class Accumulator {
  static constexpr int kRuns = kTokens / 8;
  OCTAVO_SHARED static constexpr TileShape shape() { return {kGroups, kTokens, kTileBytesOf<Weight>}; }

 public:
  using Sums = float[kRuns][4];

  // `firstBlock` is the cluster's first that fills this block's ring.
  __device__ Accumulator(const WarpgroupParameters& parameters, const SharedParts& memory, DepthRange depths, int group,
                         int firstBlock)
      : parameters_(parameters),
        memory_(memory),
        barriers_(*memory.barriers),
        depths_(depths),
        group_(group),
        weights_(sharedAddress(memory.ring) + group * kWarpgroupRows * kTileRowBytes),
        inputs_(sharedAddress(memory.ring) + shape().inputOffset()),
        firstEmpty_(
            inClusterBlock(barriers_.empty[0].address(), firstBlock + (threadIdx.x & (parameters.sharers - 1)))) {}

  // Each of these calls during(depth) while that depth tile's products run.
  template <typename During>
  __device__ void addDense(Sums& sums, During during) {
    int previous = 0;
#pragma unroll 1
    for (int depth = depths_.first; depth < depths_.end; depth++, cursor_.advance(parameters_.stages)) {
      awaitStage();
      startDense(sums, depth > depths_.first);
      awaitProducts<1>();
      release(previous, depth > depths_.first);
      previous = cursor_.stage;
      during(depth);
    }
    finish(sums, previous);
  }

  // One half of a tile is made ready while the other's products run.
  template <typename During>
  __device__ void addCompressed(Sums& sums, During during) {
    const uint8_t* tiles = memory_.ring + group_ * (kWarpgroupRows / kTileRows) * sizeof(Weight);
    int previous = 0;
#pragma unroll 1
    for (int depth = depths_.first; depth < depths_.end; depth++, cursor_.advance(parameters_.stages)) {
      awaitStage();
      const int offset = cursor_.stage * shape().stageBytes();
      const Decoder<Weight> decoder(reinterpret_cast<const Weight*>(tiles + offset), *memory_.fp4Table);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        auto decoded = decoder.decode(half);
        decoded.pin();
        beginProducts();
        decoded.multiply(sums, inputs_ + (offset + half * kTileRowBytes / 2), half > 0 || depth > depths_.first);
        commitProducts();
        awaitProducts<1>();
        if (half == 0) release(previous, depth > depths_.first);
      }
      previous = cursor_.stage;
      during(depth);
    }
    finish(sums, previous);
  }

  // The sums stay in the tensor cores' registers, in units of the current depth tile's scales, and are rescaled
  // between depth tiles. Adding scaled products instead takes twice the registers, and so a narrower tile.
  template <typename During>
  __device__ void addScaledByDepth(Sums& sums, int weightRow, During during) {
    if constexpr (kGroups == 2) {
      const Turns turns(group_);
      addRescaling(sums, weightRow, during, [&](auto start) { turns.take(), start(), turns.pass(); });
    } else {
      addRescaling(sums, weightRow, during, [](auto start) { start(); });
    }
  }

  // Likewise, but between groups. Unrolled, each group's product would get sums of its own.
  template <typename During>
  __device__ void addGrouped(Sums& sums, During during) {
    constexpr int kInTile = kTileRowBytes / kF8GroupColumns;
    awaitStage();
    uint32_t codes[4];
    groupAt(0).load(codes);
    float2 units = groupAt(0).units();
#pragma unroll 1
    for (int group = kInTile * depths_.first; group < kInTile * depths_.end; group++) {
      const int stage = cursor_.stage, index = group & kInTile - 1;
      const bool endsTile = index == kInTile - 1, last = group + 1 == kInTile * depths_.end;
      pinWords(codes);
      beginProducts();
      multiplyAsync(sums, codes, inputs_ + (stage * shape().stageBytes() + index * kF8GroupColumns),
                    group > kInTile * depths_.first);
      commitProducts();
      if (endsTile) during(group / kInTile), cursor_.advance(parameters_.stages);
      if (endsTile && !last) awaitStage();
      const GroupDecoder next = groupAt(index + 1 & kInTile - 1);
      const float2 nextUnits = last ? float2{1, 1} : next.units();
      const float2 ratios{units.x * fastReciprocal(nextUnits.x), units.y * fastReciprocal(nextUnits.y)};
      units = nextUnits;
      awaitProducts<0>();
      // No sooner: the product reads its codes' registers until it ends.
      if (!last) next.load(codes);
      release(stage, endsTile);
      rescale(sums, ratios);
    }
  }

  // With outputs in the ring, a tile's last stage is followed by one for each consumer. Returns this consumer's.
  __device__ uint8_t* borrowStage() {
#pragma unroll
    for (int group = 0; group < kGroups; group++, cursor_.advance(parameters_.stages)) {
      awaitStage();
      release(cursor_.stage, group != group_);
      if (group == group_) borrowed_ = cursor_.stage;
    }
    return memory_.ring + borrowed_ * shape().stageBytes();
  }

  // If one is borrowed, once the leader's store has read it.
  __device__ void returnStage() {
    if (!shape().wide() || borrowed_ < 0) return;
    if (leadsGroup()) awaitStoresRead();
    __syncwarp();
    release(borrowed_);
    borrowed_ = -1;
  }

 private:
  __device__ void awaitStage() const { barriers_.full[cursor_.stage].wait(cursor_.parity); }

  __device__ void release(int stage, bool really = true) const {
    arriveAcrossCluster(firstEmpty_ + stage * sizeof(Barrier), releases_ && really);
  }

  __device__ void finish(Sums& sums, int lastStage) const {
    awaitProducts<0>();
    pin(sums);
    release(lastStage);
  }

  __device__ GroupDecoder groupAt(unsigned index) const {
    return {memory_.ring + cursor_.stage * shape().stageBytes(), shape().weightBytes(), index};
  }

  // By a factor for each of the thread's two weight rows.
  __device__ static void rescale(Sums& sums, float2 factors) {
    pin(sums);
#pragma unroll
    for (int i = 0; i < 4 * kRuns; i++) sums[i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
    pin(sums);
  }

  __device__ void startDense(Sums& sums, bool accumulate) const {
    const Operand a = weights_ + cursor_.stage * shape().stageBytes();
    const Operand b = inputs_ + cursor_.stage * shape().stageBytes();
    beginProducts();
#pragma unroll
    for (int byte = 0; byte < kTileRowBytes; byte += kProductDepthBytes) {
      multiplyAsync<Weight>(sums, a + byte, b + byte, accumulate || byte > 0);
    }
    commitProducts();
  }

  template <typename During, typename Start>
  __device__ void addRescaling(Sums& sums, int weightRow, During during, Start start) {
    const LinearOp& op = parameters_.op;
    // Lanes whose rows have the same scales each hold one depth tile's of a window, and ask for them a window early.
    const int window = op.scales.granularity == WeightScales::vector ? 4 : 16;
    const int row = weightRow < op.weight.rows ? weightRow : 0;
    const auto loadScales = [&](int first) {
      const int depth = first + (threadIdx.x & window - 1);
      const auto at = [&](int row, int depth) {
        return depth < depths_.end ? *depthScaleAt(op.scales, row, depth) : 1;
      };
      return float4{at(row, depth), at(row, depth + 1), at(row + kRowGroup, depth), at(row + kRowGroup, depth + 1)};
    };

    float4 ahead = loadScales(depths_.first);
    awaitStage();
#pragma unroll 1
    for (int first = depths_.first; first < depths_.end; first += window) {
      const float2 ratios{unitOf(ahead.x) * fastReciprocal(unitOf(ahead.y)),
                          unitOf(ahead.z) * fastReciprocal(unitOf(ahead.w))};
      ahead = loadScales(first + window);
#pragma unroll 1
      for (int depth = first; depth < min(first + window, depths_.end); depth++) {
        start([&] { startDense(sums, depth > depths_.first); });
        // All else that a turn needs happens while its products run.
        const float low = __shfl_sync(kAllLanes, ratios.x, depth - first, window),
                    high = __shfl_sync(kAllLanes, ratios.y, depth - first, window);
        during(depth);
        const int stage = cursor_.stage;
        cursor_.advance(parameters_.stages);
        if (depth + 1 < depths_.end) awaitStage();
        awaitProducts<0>();
        pin(sums);
        if (op.quantize.granularity == InputQuantization::vector) rescaleTokens(sums, stage);
        release(stage);
        rescale(sums, {low, high});
      }
    }
  }

  __device__ void rescaleTokens(Sums& sums, int stage) const {
    const float2* ratios = reinterpret_cast<const float2*>(memory_.inputRatios + stage * kTokens) + threadIdx.x % 4;
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      const float2 pair = ratios[4 * run];
      sums[run][0] *= pair.x, sums[run][1] *= pair.y, sums[run][2] *= pair.x, sums[run][3] *= pair.y;
    }
    __syncwarp();  // one lane releases the stage for all
  }

  const WarpgroupParameters& parameters_;
  const SharedParts memory_;
  WarpgroupBarriers& barriers_;
  const DepthRange depths_;
  const int group_;
  const Operand weights_, inputs_;  // the first stage's
  const uint32_t firstEmpty_;       // lane l of a warp releases stages to sharer l
  const bool releases_ = threadIdx.x % kWarp < parameters_.sharers;
  RingCursor cursor_;
  int borrowed_ = -1;
};

}  // namespace octavo::cuda
