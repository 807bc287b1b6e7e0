// A grouped product on Hopper's wgmma.
//
// Blocks are persistent, and take turns at the tiles: a batch by 128 of its member's weight rows. Weights are the
// 64-row operand, and each tile uses the narrowest instruction that holds its batch. One warp feeds a ring by bulk
// copies, and each of two consumer warpgroups owns 64 weight rows.
#pragma once

#include <cuda.h>

#include "cuda/experts/grouped/layout.cuh"
#include "cuda/linear/warpgroup/output_tile.cuh"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda::experts {

constexpr int kConsumers = kBlockRows / kWarpgroupRows;
constexpr int kStageWeightBytes = kBlockRows * kTileRowBytes;
constexpr int kMostRingStages = 8;
// A consumer writes more than this in two pieces, which leaves the widest ring a fourth stage.
constexpr int kMostOutputBytes = 16 * 1024;

// Shared memory holds the ring, each consumer's output tile, this, then each stage's weight scales.
struct WarpgroupControl {
  float2 slotScales[kConsumers][kWidestBatch / 2];
  Barrier full[kMostRingStages], empty[kMostRingStages];
};

struct WarpgroupParameters {
  CUtensorMap weightMap;
  GroupedProduct product;
  int stages;
  int sharers;      // blocks of a cluster that take neighbouring weights, and each copy a part of the batch for all
  int stageScales;  // one for each row, or for each group of rows; none unless they vary along K

  OCTAVO_SHARED int stageBytes() const { return kStageWeightBytes + product.plan.batchSlots * kTileRowBytes; }
  OCTAVO_SHARED int outputBytes() const {
    const int bytes = product.plan.batchSlots * product.outputs.rowBytes;
    return bytes < kMostOutputBytes ? bytes : kMostOutputBytes;
  }
};

// Registers move between whole warpgroups, so wide consumers need a whole one to take them from.
OCTAVO_SHARED constexpr int warpgroupThreads(bool wide) {
  return kConsumers * kWarpgroup + (wide ? kWarpgroup : kWarp);
}

template <typename Element, bool kGated, bool kWide>
class WarpgroupProduct {
 public:
  __device__ WarpgroupProduct(const WarpgroupParameters& parameters, uint8_t* memory)
      : parameters_(parameters),
        product_(parameters.product),
        ring_(sharedAddress(memory)),
        outputs_(memory + parameters.stages * parameters.stageBytes()),
        control_(*reinterpret_cast<WarpgroupControl*>(outputs_ + kConsumers * parameters.outputBytes())),
        depths_(product_.inputs.columns * sizeof(Element) / kTileRowBytes) {}

  __device__ void run() const {
    if (threadIdx.x < parameters_.stages) {
      control_.full[threadIdx.x].initialize(1 + min(parameters_.stageScales, kWarp));
      control_.empty[threadIdx.x].initialize(kConsumers * 4 * parameters_.sharers);
    }
    __syncthreads();
    if (parameters_.sharers > 1) meetCluster();
    letNextKernelStart();
    if (group_ == kConsumers) {
      if constexpr (kWide) shrinkRegisters<40>();
      if (threadIdx.x < kConsumers * kWarpgroup + kWarp) produce();
    } else {
      if constexpr (kWide) growRegisters<232>();
      consume();
    }
  }

 private:
  struct Tile {
    Batch batch;
    int rowBlock, stackRow;

    __device__ int paddedSlots() const { return roundUp(batch.slots, kSlotMultiple); }
  };

  // The plan was complete before this kernel started. Each batch is asked for a tile ahead.
  template <typename Visit>
  __device__ void forEachTile(Visit visit) const {
    const Divisor rowBlocks(product_.rowBlocks());
    const int tiles = __ldcg(&product_.plan.totals->batches) * rowBlocks.value;
    const auto batchOf = [&](int tile) {
      return tile < tiles ? __ldcg(reinterpret_cast<const int4*>(product_.plan.batches + rowBlocks.divide(tile).x))
                          : int4{};
    };
    int4 next = batchOf(blockIdx.x);
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const Batch batch{next.x, next.y, int(uniform(next.z)), next.w};
      next = batchOf(tile + gridDim.x);
      const int rowBlock = rowBlocks.divide(tile).y;
      visit(Tile{batch, rowBlock, batch.member * product_.expertRows + rowBlock * kBlockRows});
    }
  }

  __device__ uint32_t stageAddress(int stage) const { return ring_ + stage * parameters_.stageBytes(); }
  __device__ float* scalesOf(int stage) const {
    return reinterpret_cast<float*>(&control_ + 1) + stage * parameters_.stageScales;
  }

  __device__ void copyWeights(const Tile& tile, int depth, int stage) const {
    Barrier& full = control_.full[stage];
    if (lane() == 0) {
      full.arriveExpecting(kStageWeightBytes + tile.paddedSlots() * kTileRowBytes);
      copyBox(stageAddress(stage), &parameters_.weightMap, depth * (kTileBytes / sizeof(uint64_t)),
              tile.stackRow / kTileRows, full, cachePolicy(tile.batch.alone));
    }
    if (lane() >= parameters_.stageScales) return;
    const int spacing = parameters_.stageScales == kBlockRows ? 1 : kRowGroup;
#pragma unroll 1
    for (int i = lane(); i < parameters_.stageScales; i += kWarp) {
      copyWord(sharedAddress(scalesOf(stage) + i),
               depthScaleAt(product_.stack.scales, tile.stackRow + i * spacing, depth));
    }
    full.arriveWhenCopiesLand();
  }

  __device__ void copyInputs(const Tile& tile, int depth, int stage) const {
    if (lane() != 0) return;
    const uint32_t target = stageAddress(stage) + kStageWeightBytes;
    const uint8_t* source = product_.inputs.slabs.run(depth, tile.batch.firstSlot);
    const int bytes = tile.paddedSlots() * kTileRowBytes, offset = blockIdx.x % 2 * bytes / 2;
    if (parameters_.sharers > 1)
      return copyBulkToPair(target + offset, source + offset, bytes / 2, control_.full[stage]);
    copyBulk(target, source, bytes, control_.full[stage], cachePolicy(false));
  }

  __device__ void produce() const {
    prefetchTensorMap(&parameters_.weightMap);
    RingCursor cursor;
    bool first = true;
    forEachTile([&](const Tile& tile) {
      // The ring fills with weights while the previous kernel still runs.
      const int early = first ? min(parameters_.stages, depths_) : 0;
#pragma unroll 1
      for (int stage = 0; stage < early; stage++) copyWeights(tile, stage, stage);
      if (first) awaitEarlierKernels();
      first = false;
#pragma unroll 1
      for (int depth = 0; depth < depths_; depth++, cursor.advance(parameters_.stages)) {
        if (depth >= early)
          control_.empty[cursor.stage].wait(cursor.parity ^ 1), copyWeights(tile, depth, cursor.stage);
        copyInputs(tile, depth, cursor.stage);
        __syncwarp();  // a lane that fell two laps behind would miss its phase
      }
    });
    // A block must outlive the releases that cross the cluster.
#pragma unroll 1
    for (int stage = 0; stage < parameters_.stages; stage++, cursor.advance(parameters_.stages)) {
      control_.empty[cursor.stage].wait(cursor.parity ^ 1);
    }
  }

  // The first of a consumer thread's two, within the tile.
  __device__ static int weightRow() { return threadIdx.x / kWarp * kTileRows + lane() / 4; }

  // Waits for a stage, and gives the scales of the thread's rows. A block of zeros may have a scale of zero, which
  // cannot be a unit.
  __device__ float2 unitsOf(RingCursor cursor) const {
    control_.full[cursor.stage].wait(cursor.parity);
    if (sizeof(Element) > 1 || parameters_.stageScales == 0) return {1, 1};
    const int shift = parameters_.stageScales == kBlockRows ? 0 : 3;
    const auto unit = [&](int row) {
      const float scale = scalesOf(cursor.stage)[row >> shift];
      return fabsf(scale) < 1e-20f ? 1e-20f : scale;
    };
    return {unit(weightRow()), unit(weightRow() + kRowGroup)};
  }

  template <int kRuns>
  __device__ static void scaleRows(float (&sums)[kRuns][4], float2 factors) {
#pragma unroll
    for (int i = 0; i < 4 * kRuns; i++) sums[i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
  }

  // The sums stay in the tensor cores' registers, in units of the current depth tile's scales, which are returned.
  // Wide tiles take turns at the tensor cores and look a stage ahead. Narrow ones wait on memory, so they release
  // first.
  template <int kRuns>
  __device__ float2 accumulate(float (&sums)[kRuns][4], RingCursor& cursor, const Turns* turns) const {
    float2 units = unitsOf(cursor);
#pragma unroll 1
    for (int depth = 0;;) {
      const Operand weights(stageAddress(cursor.stage) + group_ * kWarpgroupRows * kTileRowBytes);
      const Operand inputs(stageAddress(cursor.stage) + kStageWeightBytes);
      if constexpr (kWide) turns->take();
      beginProducts();
#pragma unroll
      for (int byte = 0; byte < kTileRowBytes; byte += kProductDepthBytes) {
        multiplyAsync<Element>(sums, weights + byte, inputs + byte, true);
      }
      commitProducts();
      if constexpr (kWide) turns->pass();
      const uint32_t empty = firstEmpty_ + cursor.stage * sizeof(Barrier);
      cursor.advance(parameters_.stages);
      const bool more = ++depth < depths_;
      float2 next = kWide && more ? unitsOf(cursor) : units;
      awaitProducts<0>();
      pin(sums);
      arriveAcrossCluster(empty, lane() < parameters_.sharers);
      if (!more) return units;
      if (!kWide) next = unitsOf(cursor);
      if (sizeof(Element) == 1 && parameters_.stageScales > 0) {
        scaleRows(sums, {units.x * fastReciprocal(next.x), units.y * fastReciprocal(next.y)});
      }
      pin(sums);
      units = next;
    }
  }

  template <int kSlots>
  __device__ void multiplyTile(const Tile& tile, RingCursor& cursor, const Turns* turns) const {
    constexpr int kRuns = kSlots / kSlotMultiple;
    constexpr int kPieceRuns = kMostOutputBytes / kTileRowBytes / kSlotMultiple;
    constexpr bool kScalesSlots = sizeof(Element) == 1;
    const int thread = threadIdx.x % kWarpgroup;
    float2* const slotScales = control_.slotScales[group_];
    if (kScalesSlots && 4 * thread < tile.paddedSlots()) {
      copyOrZero(sharedAddress(slotScales + 2 * thread), product_.inputs.scales + tile.batch.firstSlot + 4 * thread);
    }
    float2 factors{1, 1};
    if (product_.stack.scales.granularity == WeightScales::row) {
      const float* scales = product_.stack.scales.values.template row<float>(0) + tile.stackRow + weightRow();
      factors = {scales[0], scales[kRowGroup]};
    }
    float sums[kRuns][4] = {};
    pin(sums);
    const float2 units = accumulate(sums, cursor, turns);
    if (sizeof(Element) == 1) scaleRows(sums, {factors.x * units.x, factors.y * units.y});

    if (kScalesSlots) awaitAllCopies();
    constexpr int kFirstRuns = kGated || kRuns < kPieceRuns ? kRuns : kPieceRuns;
    writePiece<0, kFirstRuns>(tile, sums, slotScales);
    if constexpr (kRuns > kFirstRuns) writePiece<kFirstRuns, kRuns - kFirstRuns>(tile, sums, slotScales);
  }

  template <int kFirstRun, int kRuns, int kAllRuns>
  __device__ void writePiece(const Tile& tile, const float (&sums)[kAllRuns][4], const float2* slotScales) const {
    const bool leads = threadIdx.x % kWarpgroup == 0;
    if (leads) awaitStoresRead();
    syncThreads(1 + group_, kWarpgroup);
    float piece[kRuns][4];
    memcpy(piece, sums[kFirstRun], sizeof(piece));
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      float (&values)[4] = piece[run];
      if constexpr (sizeof(Element) == 1) {
        const float2 scales = slotScales[4 * (kFirstRun + run) + lane() % 4];
        values[0] *= scales.x, values[1] *= scales.y, values[2] *= scales.x, values[3] *= scales.y;
      }
      if constexpr (kGated) values[0] = siluTimes(values[0], values[2]), values[1] = siluTimes(values[1], values[3]);
    }
    uint8_t* const output = outputs_ + group_ * parameters_.outputBytes();
    OutputTile<kRuns, kGated>(output).template writeWide<false>(piece, 1);
    exposeToAsyncUnits();
    syncThreads(1 + group_, kWarpgroup);
    if (!leads) return;
    const int first = kFirstRun * kSlotMultiple, slots = min(kRuns * kSlotMultiple, tile.paddedSlots() - first);
    storeBulk(product_.outputs.run(tile.rowBlock * kConsumers + group_, tile.batch.firstSlot + first),
              sharedAddress(output), slots * product_.outputs.rowBytes);
  }

  template <int kSlots, int... kWider>
  __device__ void multiplyNarrowest(const Tile& tile, RingCursor& cursor, const Turns* turns) const {
    if constexpr (sizeof...(kWider) > 0) {
      if (tile.batch.slots > kSlots) return multiplyNarrowest<kWider...>(tile, cursor, turns);
    }
    multiplyTile<kSlots>(tile, cursor, turns);
  }

  __device__ void consume() const {
    awaitEarlierKernels();
    RingCursor cursor;
    if constexpr (kWide) {
      const Turns turns(group_);
      forEachTile(
          [&](const Tile& tile) { multiplyNarrowest<32, 64, 96, 128, 160, 192, 224, 256>(tile, cursor, &turns); });
    } else {
      forEachTile([&](const Tile& tile) { multiplyNarrowest<16, 32, 64>(tile, cursor, nullptr); });
    }
    if (threadIdx.x % kWarpgroup == 0) awaitStoresRead();
  }

  const WarpgroupParameters& parameters_;
  const GroupedProduct& product_;
  const uint32_t ring_;
  uint8_t* const outputs_;
  WarpgroupControl& control_;
  const int depths_;
  const int group_ = uniform(threadIdx.x / kWarpgroup);
  // Lane l of a warp releases stages to sharer l.
  const uint32_t firstEmpty_ = inClusterBlock(control_.empty[0].address(), threadIdx.x&(parameters_.sharers - 1));
};

template <typename Element, bool kGated, bool kWide>
__global__ void __launch_bounds__(warpgroupThreads(kWide), kWide ? 1 : 2)
    warpgroupProduct(const __grid_constant__ WarpgroupParameters parameters) {
#if __CUDA_ARCH__ == 900
  WarpgroupProduct<Element, kGated, kWide>(parameters, dynamicSharedMemory()).run();
#endif
}

}  // namespace octavo::cuda::experts
