// A warpgroup that multiplies 64 of each tile's weight rows, with the narrowest instruction that holds the batch.
#pragma once

#include "cuda/experts/grouped/warpgroup/ring.cuh"
#include "cuda/linear/warpgroup/output_tile.cuh"

namespace octavo::cuda::experts {

template <typename Weight, bool kGated, bool kWide>
class Consumer : Ring<Weight> {
  using Base = Ring<Weight>;
  using Base::parameters_, Base::product_, Base::barriers_, Base::depths_;
  static constexpr bool kQuantized = !std::is_same_v<Weight, bf16>;

 public:
  __device__ Consumer(const Base& ring, int group) : Base(ring), group_(group) {}

  __device__ void run() {
    awaitEarlierKernels();
    if constexpr (!kWide) {
      this->forEachTile([&](const Tile& tile) { multiplyNarrowest<16, 32, 64>(tile, nullptr); });
    } else if constexpr (kCompressed<Weight>) {
      this->forEachTile([&](const Tile& tile) { multiplyNarrowest<64, 128, 192, 256>(tile, nullptr); });
    } else {
      const Turns turns(group_);
      this->forEachTile(
          [&](const Tile& tile) { multiplyNarrowest<32, 64, 96, 128, 160, 192, 224, 256>(tile, &turns); });
    }
    if (threadIdx.x % kWarpgroup == 0) awaitStoresRead();
  }

 private:
  // The first of the thread's two, within the tile.
  __device__ static int weightRow() { return threadIdx.x / kWarp * kTileRows + lane() / 4; }

  __device__ const uint8_t* ownWeights() const {
    return this->weightsOf(cursor_.stage) + group_ * (Base::kWeightBytes / kConsumers);
  }
  __device__ void awaitStage() const { barriers_.full[cursor_.stage].wait(cursor_.parity); }
  __device__ void release(int stage, bool really = true) const {
    arriveAcrossCluster(firstEmpty_ + stage * sizeof(Barrier), really && lane() < parameters_.sharers);
  }

  // Waits for the stage, and gives the scales of the thread's rows.
  __device__ float2 awaitUnits() const {
    awaitStage();
    if (!kQuantized || parameters_.stageScales == 0) return {1, 1};
    const int shift = parameters_.stageScales == kBlockRows ? 0 : 3;
    const float* scales = this->scalesOf(cursor_.stage);
    return {unitOf(scales[weightRow() >> shift]), unitOf(scales[(weightRow() + kRowGroup) >> shift])};
  }

  template <int kRuns>
  __device__ static void scaleRows(float (&sums)[kRuns][4], float2 factors) {
#pragma unroll
    for (int i = 0; i < 4 * kRuns; i++) sums[i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
  }

  template <int kRuns>
  __device__ static void changeUnits(float (&sums)[kRuns][4], float2& units, float2 next) {
    scaleRows(sums, {units.x * fastReciprocal(next.x), units.y * fastReciprocal(next.y)});
    pin(sums);
    units = next;
  }

  // The sums stay in the tensor cores' registers, in units of the current depth tile's scales, which are returned.
  // Wide tiles take turns at the tensor cores and look a stage ahead. Narrow ones wait on memory, so they release
  // first.
  template <int kRuns>
  __device__ float2 addDense(float (&sums)[kRuns][4], const Turns* turns) {
    float2 units = awaitUnits();
#pragma unroll 1
    for (int depth = 0;;) {
      const Operand weights(sharedAddress(ownWeights())), inputs(this->inputsOf(cursor_.stage));
      if constexpr (kWide) turns->take();
      beginProducts();
#pragma unroll
      for (int byte = 0; byte < kTileRowBytes; byte += kProductDepthBytes) {
        multiplyAsync<Weight>(sums, weights + byte, inputs + byte, true);
      }
      commitProducts();
      if constexpr (kWide) turns->pass();
      const int stage = cursor_.stage;
      cursor_.advance(parameters_.stages);
      const bool more = ++depth < depths_;
      float2 next = kWide && more ? awaitUnits() : units;
      awaitProducts<0>();
      pin(sums);
      release(stage);
      if (!more) return units;
      if (!kWide) next = awaitUnits();
      if (kQuantized && parameters_.stageScales > 0) changeUnits(sums, units, next);
      pin(sums);
    }
  }

  // One half of a depth tile is decoded while the other's products run. Returns the sums' units.
  template <int kRuns>
  __device__ float2 addCompressed(float (&sums)[kRuns][4]) {
    int previous = 0;
#pragma unroll 1
    for (int depth = 0; depth < depths_; depth++, cursor_.advance(parameters_.stages)) {
      awaitStage();
      const Decoder<Weight> decoder(reinterpret_cast<const Weight*>(ownWeights()), this->fp4Table());
      const Operand inputs(this->inputsOf(cursor_.stage));
#pragma unroll
      for (int half = 0; half < 2; half++) {
        auto decoded = decoder.decode(half);
        decoded.pin();
        beginProducts();
        decoded.multiply(sums, inputs + half * kTileRowBytes / 2, true);
        commitProducts();
        awaitProducts<1>();
        if (half == 0) release(previous, depth > 0);
      }
      previous = cursor_.stage;
    }
    awaitProducts<0>();
    pin(sums);
    release(previous);
    constexpr float kUnit = std::is_same_v<Weight, Fp4> ? kFp4Divisor : 1;
    return {kUnit, kUnit};
  }

  // The sums change units before each group, while the other consumer's product runs.
  template <int kRuns>
  __device__ float2 addGrouped(float (&sums)[kRuns][4]) {
    constexpr unsigned kInTile = kTileRowBytes / kF8GroupColumns;
    float2 units{1, 1};
#pragma unroll 1
    for (int group = 0; group < kInTile * depths_; group++) {
      const unsigned index = group % kInTile;
      if (index == 0) awaitStage();
      const GroupDecoder decoder(this->weightsOf(cursor_.stage), Base::kWeightBytes, index);
      uint32_t codes[4];
      decoder.load(codes);
      changeUnits(sums, units, decoder.units());
      pinWords(codes);
      beginProducts();
      multiplyAsync(sums, codes, Operand(this->inputsOf(cursor_.stage)) + index * kF8GroupColumns, true);
      commitProducts();
      awaitProducts<0>();
      pin(sums);
      if (index == kInTile - 1) release(cursor_.stage), cursor_.advance(parameters_.stages);
    }
    return units;
  }

  template <int kSlots, int... kWider>
  __device__ void multiplyNarrowest(const Tile& tile, const Turns* turns) {
    if constexpr (sizeof...(kWider) > 0) {
      if (tile.batch.slots > kSlots) return multiplyNarrowest<kWider...>(tile, turns);
    }
    multiplyTile<kSlots / kSlotMultiple>(tile, turns);
  }

  template <int kRuns>
  __device__ void multiplyTile(const Tile& tile, const Turns* turns) {
    constexpr int kPieceRuns = kMostOutputBytes / kTileRowBytes / kSlotMultiple;
    const int thread = threadIdx.x % kWarpgroup;
    if (kQuantized && 4 * thread < tile.paddedSlots()) {
      copyOrZero(sharedAddress(this->slotScalesOf(group_) + 2 * thread),
                 product_.inputs.scales + tile.batch.firstSlot + 4 * thread);
    }
    float2 factors{1, 1};
    if (product_.stack.scales.granularity == WeightScales::row) {
      const float* scales = product_.stack.scales.values.template row<float>(0) + tile.stackRow + weightRow();
      factors = {scales[0], scales[kRowGroup]};
    }
    float sums[kRuns][4] = {};
    pin(sums);
    float2 units;
    if constexpr (std::is_same_v<Weight, GroupedF8>) {
      units = addGrouped(sums);
    } else if constexpr (kCompressed<Weight>) {
      units = addCompressed(sums);
    } else {
      units = addDense(sums, turns);
    }
    if (kQuantized) scaleRows(sums, {factors.x * units.x, factors.y * units.y}), awaitAllCopies();

    constexpr int kFirstRuns = kGated || kRuns < kPieceRuns ? kRuns : kPieceRuns;
    writePiece<0, kFirstRuns>(tile, sums);
    if constexpr (kRuns > kFirstRuns) writePiece<kFirstRuns, kRuns - kFirstRuns>(tile, sums);
  }

  template <int kFirstRun, int kRuns, int kAllRuns>
  __device__ void writePiece(const Tile& tile, const float (&sums)[kAllRuns][4]) const {
    const bool leads = threadIdx.x % kWarpgroup == 0;
    if (leads) awaitStoresRead();
    syncThreads(1 + group_, kWarpgroup);
    float piece[kRuns][4];
    memcpy(piece, sums[kFirstRun], sizeof(piece));
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      float (&values)[4] = piece[run];
      if constexpr (kQuantized) {
        const float2 scales = this->slotScalesOf(group_)[4 * (kFirstRun + run) + lane() % 4];
        values[0] *= scales.x, values[1] *= scales.y, values[2] *= scales.x, values[3] *= scales.y;
      }
      if constexpr (kGated) values[0] = siluTimes(values[0], values[2]), values[1] = siluTimes(values[1], values[3]);
    }
    uint8_t* const output = this->outputOf(group_);
    OutputTile<kRuns, kGated>(output).template writeWide<false>(piece, 1);
    exposeToAsyncUnits();
    syncThreads(1 + group_, kWarpgroup);
    if (!leads) return;
    const int first = kFirstRun * kSlotMultiple, slots = min(kRuns * kSlotMultiple, tile.paddedSlots() - first);
    storeBulk(product_.outputs.run(tile.rowBlock * kConsumers + group_, tile.batch.firstSlot + first),
              sharedAddress(output), slots * product_.outputs.rowBytes);
  }

  const int group_;
  // Lane l of a warp releases stages to sharer l.
  const uint32_t firstEmpty_ = inClusterBlock(barriers_.empty[0].address(), lane() & (parameters_.sharers - 1));
  RingCursor cursor_;
};

}  // namespace octavo::cuda::experts
