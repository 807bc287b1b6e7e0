// What the host, the producer and the consumers of the wgmma product agree on.
#pragma once

#include <cuda.h>

#include "cuda/experts/grouped/layout.cuh"
#include "cuda/linear/warpgroup/decoders.cuh"
#include "cuda/linear/warpgroup/weight_boxes.cuh"

namespace octavo::cuda::experts {

constexpr int kConsumers = kBlockRows / kWarpgroupRows;
constexpr int kBlockTiles = kBlockRows / kTileRows;
constexpr int kMostRingStages = 8;
// A consumer writes more than this in two pieces, which leaves the widest ring a fourth stage.
constexpr int kMostOutputBytes = 16 * 1024;

struct RingBarriers {
  Barrier full[kMostRingStages], empty[kMostRingStages];
};

struct WarpgroupParameters {
  CUtensorMap weightMap;
  GroupedProduct product;
  int stageBytes;  // the weights, then the batch
  int stages;
  int sharers;      // blocks of a cluster that take neighbouring weights, and each copy a part of the batch for all
  int stageScales;  // one for each row, or for each group of rows; none unless they vary along K

  // For each consumer.
  OCTAVO_SHARED int slotScaleBytes() const { return product.plan.batchSlots * sizeof(float); }
  OCTAVO_SHARED int outputBytes() const {
    const int bytes = product.plan.batchSlots * product.outputs.rowBytes;
    return bytes < kMostOutputBytes ? bytes : kMostOutputBytes;
  }
};

// Registers move between whole warpgroups, so wide consumers need a whole one to take them from.
OCTAVO_SHARED constexpr int warpgroupThreads(bool wide) {
  return kConsumers * kWarpgroup + (wide ? kWarpgroup : kWarp);
}

using WarpgroupKernel = void (*)(WarpgroupParameters);

// Each kind of weights is compiled in a file of its own, so that they build side by side.
template <typename Weight>
WarpgroupKernel warpgroupKernel(bool gated, bool wide);

// A batch by kBlockRows of its member's weight rows.
struct Tile {
  Batch batch;
  int rowBlock, stackRow;

  __device__ int paddedSlots() const { return roundUp(batch.slots, kSlotMultiple); }
};

// Shared memory holds the stages, each consumer's output tile, each consumer's slot scales, the barriers, and then
// either each stage's weight scales or FP4's table.
template <typename Weight>
class Ring {
 public:
  static constexpr int kWeightBytes = kBlockTiles * kTileBytesOf<Weight>;
  static_assert(kWeightBytes % (kSlotMultiple * kTileRowBytes) == 0, "the batch must start on a swizzle's boundary");

  __device__ Ring(const WarpgroupParameters& parameters, uint8_t* memory)
      : parameters_(parameters),
        product_(parameters.product),
        stages_(memory),
        outputs_(memory + parameters.stages * parameters.stageBytes),
        barriers_(*reinterpret_cast<RingBarriers*>(slotScalesOf(kConsumers))),
        depths_(product_.inputs.columns / (std::is_same_v<Weight, bf16> ? kTileRowBytes / 2 : kTileRowBytes)) {}

  // The block must synchronise before it uses the ring.
  __device__ void initialize() const {
    if (threadIdx.x < parameters_.stages) {
      barriers_.full[threadIdx.x].initialize(1 + min(parameters_.stageScales, kWarp));
      barriers_.empty[threadIdx.x].initialize(kConsumers * 4 * parameters_.sharers);
    }
    if constexpr (std::is_same_v<Weight, Fp4>) fp4Table().fill();
  }

 protected:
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

  __device__ const uint8_t* weightsOf(int stage) const { return stages_ + stage * parameters_.stageBytes; }
  __device__ uint32_t inputsOf(int stage) const { return sharedAddress(weightsOf(stage)) + kWeightBytes; }
  __device__ uint8_t* outputOf(int consumer) const { return outputs_ + consumer * parameters_.outputBytes(); }
  __device__ float2* slotScalesOf(int consumer) const {
    return reinterpret_cast<float2*>(outputOf(kConsumers) + consumer * parameters_.slotScaleBytes());
  }
  __device__ float* scalesOf(int stage) const {
    return reinterpret_cast<float*>(&barriers_ + 1) + stage * parameters_.stageScales;
  }
  __device__ Fp4Table& fp4Table() const { return *reinterpret_cast<Fp4Table*>(&barriers_ + 1); }

  const WarpgroupParameters& parameters_;
  const GroupedProduct& product_;
  const uint8_t* const stages_;
  uint8_t* const outputs_;
  RingBarriers& barriers_;
  const int depths_;
};

}  // namespace octavo::cuda::experts
