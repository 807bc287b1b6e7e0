// A linear of up to 8 rows, whose cost is reading the weights.
//
// Each block owns some row tiles. One warp streams them through a ring in shared memory, starting before the previous
// kernel ends, so memory stays busy between kernels. Eight multiply them, and three finish the sums.
#include <bit>

#include "cuda/linear/streamed/multiplier.cuh"
#include "cuda/wgmma.cuh"

namespace octavo::cuda {
namespace {

using namespace streamed;

constexpr int kControlOffset = kMultiplierWarps * kWindowBytes;

// Only on Hopper does a block share its multiprocessor with the next kernel's. Its threads then start with 80
// registers, and those of the last four warps give some up to the multipliers.
#if __CUDA_ARCH__ == 900
constexpr int kBlocksEach = 2;
#else
constexpr int kBlocksEach = 1;
#endif
constexpr int kMultiplierRegisters = 96, kOtherRegisters = 48;
static_assert(kMultipliers * kMultiplierRegisters + (kThreads - kMultipliers) * kOtherRegisters == kThreads * 80);

template <typename Weight, bool kScaledByDepth, bool kLayerNorm>
__global__ void __launch_bounds__(kThreads, kBlocksEach) streamedGemm(const __grid_constant__ Parameters parameters) {
  letNextKernelStart();
  uint8_t* const memory = dynamicSharedMemory();
  auto& control = *reinterpret_cast<Control*>(memory + kControlOffset);
  const int warp = uniform(threadIdx.x / kWarp);
  WeightRing<Weight, kScaledByDepth> ring(parameters, control, memory);
  ring.initialize(warp);
  if (threadIdx.x == 0) control.begun = false;
  __syncthreads();
  if (warp < kMultiplierWarps) {
    growRegisters<kMultiplierRegisters>();
    Multiplier<Weight, kScaledByDepth, kLayerNorm>(parameters, warp, control, memory).run();
  } else {
    shrinkRegisters<kOtherRegisters>();
    if (warp == kMultiplierWarps) return ring.feed();
    const float unboost = WeightTile<Weight>::kWidened ? kWidenedShrink / kPartnerBoost : 1;
    finishBatches(parameters, warp - kMultiplierWarps - 1, control, memory, unboost);
  }
}

struct Variant {
  void (*kernel)(Parameters);
  int stageBytes;
};

Variant variantFor(const LinearOp& op) {
  return pickForWeights(op.weight.dtype, op.scales, [&]<typename Weight, bool kScaledByDepth> {
    return Variant{op.norm.kind == Norm::layer ? streamedGemm<Weight, kScaledByDepth, true>
                                               : streamedGemm<Weight, kScaledByDepth, false>,
                   WeightRing<Weight, kScaledByDepth>::stageBytes(op)};
  });
}

Layout layOut(const LinearOp& op, int rows, int stageBytes, int sharedBytes) {
  Layout layout;
  layout.sums = kControlOffset + sizeof(Control);
  layout.norm = layout.sums + BatchSums::bytes(rows);
  layout.ring = roundUp(layout.norm + normBytes(op), kTileRowBytes);
  layout.stages = std::min(kMaxStages, (sharedBytes - layout.ring) / stageBytes);
  return layout;
}

}  // namespace

RowLaunch compileStreamedGemm(Context& context, const LinearOp& op) {
  const Variant variant = variantFor(op);
  context.load(variant.kernel);
  return [&context, op, variant](int rows) {
    const Grid grid = context.oneBlockEach(kThreads);
    const int rowTiles = op.weight.rows / kTileRows, blocks = grid.blocks.x;
    const Parameters parameters{.op = op,
                                .layout = layOut(op, rows, variant.stageBytes, grid.sharedBytes),
                                .rows = rows,
                                .tokenBits = int(std::bit_width(rows - 1u)),
                                .depthTiles = tilesAlongK(op.weight.dtype, op.weight.columns),
                                .rowTilesEach = rowTiles / blocks,
                                .blocksWithMore = rowTiles % blocks,
                                .bulkCopies = context.hopper,
                                .outputFactor = 1 / op.outputScale};
    context.launch(variant.kernel, grid, parameters);
  };
}

}  // namespace octavo::cuda
