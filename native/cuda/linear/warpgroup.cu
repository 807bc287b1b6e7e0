// Chooses the wgmma kernel's tile, and how blocks cooperate, for a linear's shape.
#include <cstdio>
#include <span>

#include "cuda/linear/warpgroup_kernel.cuh"
#include "cuda/tensor_map.h"

namespace octavo::cuda {
namespace {

struct Variant {
  TileShape shape;
  void (*kernel)(WarpgroupParameters);
};

template <typename Element, bool kBlockScaled>
std::span<const Variant> variantsOf() {
#define VARIANT(groups, tokens) \
  Variant { {groups, tokens, kBlockScaled}, warpgroupGemm<Element, groups, tokens, kBlockScaled> }
  static const std::vector<Variant> variants = [] {
    std::vector<Variant> list = {VARIANT(1, 16), VARIANT(1, 32), VARIANT(1, 64), VARIANT(1, 128), VARIANT(2, 64), VARIANT(2, 128)};
    // Block scales need a second set of sums, and the widest tile has no registers for it.
    if constexpr (!kBlockScaled) list.push_back(VARIANT(2, 256));
    return list;
  }();
#undef VARIANT
  return variants;
}

struct Choice {
  const Variant* variant;
  int splits, sharers;
  int blocks;
  double cycles;
};

// A model of the time in clock cycles, fitted to a sweep of every choice on an H100.
Choice estimate(const Context& context, const LinearOp& op, int rows, const Variant& variant, int splits, int sharers) {
  constexpr double kLoadBytesPerCycle = 48, kMemoryBytesPerCycle = 1750;
  const TileShape shape = variant.shape;
  const int clusterSize = splits * sharers, depthTiles = tilesAlongK(op.weight.dtype, op.weight.columns);
  // Multiprocessors come in groups of 16 or 18, so larger clusters leave some unused.
  const int residentClusters = (clusterSize > 2 ? context.multiprocessors - 12 : context.multiprocessors) / clusterSize;
  const int tiles = ceilDivide(op.weight.rows, shape.rows() * sharers) * ceilDivide(rows, shape.tokens);
  const int waves = ceilDivide(tiles, residentClusters);
  Choice choice{&variant, splits, sharers, ceilDivide(tiles, waves) * clusterSize, INFINITY};
  if ((splits > 1 && waves > 1) || depthTiles < splits) return choice;

  const double productCycles = shape.groups * shape.tokens * 2.0;
  const double loadCycles = (shape.rows() + double(shape.tokens) / sharers) * kTileRowBytes / kLoadBytesPerCycle;
  const double epilogueCycles = 300 + 300.0 * shape.exchanges() + (clusterSize > 1 ? 1000 : 0) / double(waves);
  const double blockCycles = waves * (ceilDivide(depthTiles, splits) * std::max(productCycles, loadCycles) + epilogueCycles);
  const double memoryCycles = double(op.weight.rows) * depthTiles * kTileRowBytes / kMemoryBytesPerCycle;
  choice.cycles = std::max(blockCycles, memoryCycles + epilogueCycles) + 0.1 * blockCycles;
  return choice;
}

Choice choose(const Context& context, const LinearOp& op, int rows, std::span<const Variant> variants) {
  if (const char* forced = getenv("TUNE_GEMM")) {  // TUNING
    int index, splits, sharers;  // TUNING
    if (sscanf(forced, "%d,%d,%d", &index, &splits, &sharers) == 3) {  // TUNING
      require(index < variants.size(), "no variant");  // TUNING
      const Choice choice = estimate(context, op, rows, variants[index], splits, sharers);  // TUNING
      require(choice.cycles < INFINITY, "no fit");  // TUNING
      return choice;  // TUNING
    }  // TUNING
  }  // TUNING
  Choice best{.cycles = INFINITY};
  for (const Variant& variant : variants) {
    for (const auto [splits, sharers] : {std::pair{1, 1}, {1, 2}, {2, 1}, {4, 1}}) {
      const Choice choice = estimate(context, op, rows, variant, splits, sharers);
      if (choice.cycles < best.cycles) best = choice;
    }
  }
  return best;
}

void launchChoice(Context& context, const LinearOp& op, InputScales scales, int rows, const Choice& choice) {
  const TileShape shape = choice.variant->shape;
  const int sharedBytes = shape.groups == 1 && shape.tokens <= 64 ? kHalfSharedBytes : context.sharedBytesPerBlock;
  const int stages = std::min(kMaxWarpgroupStages, (sharedBytes - shape.fixedBytes()) / shape.stageBytes());

  // Tiles are stored swizzled, so they are copied as they are, in the widest elements that a box allows.
  const size_t streamBytes = size_t(tilesAlongK(op.weight.dtype, op.weight.columns)) * kTileBytes;
  const CUtensorMap weightMap =
      makeTensorMap(op.weight.data, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                    {streamBytes / sizeof(uint64_t), size_t(op.weight.rows / kTileRows)}, streamBytes,
                    {kTileBytes / sizeof(uint64_t), size_t(shape.rows() / kTileRows)}, CU_TENSOR_MAP_SWIZZLE_NONE);
  const size_t elementBytes = bytesOf(op.input.dtype);
  const CUtensorMap inputMap =
      makeTensorMap(op.input.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, {op.weight.columns * elementBytes, size_t(rows)},
                    op.input.stride * elementBytes, {kTileRowBytes, size_t(shape.tokens / choice.sharers)},
                    CU_TENSOR_MAP_SWIZZLE_128B);
  const Grid grid{dim3(choice.blocks), shape.threads(), size_t(stages * shape.stageBytes() + shape.fixedBytes()),
                  choice.splits * choice.sharers};
  context.launch(choice.variant->kernel, grid,
                 {weightMap, inputMap, op, scales, rows, stages, choice.splits, choice.sharers, 1 / op.outputScale});
}

}  // namespace

RowLaunch compileWarpgroupGemm(Context& context, const LinearOp& op, InputScales scales) {
  const std::span<const Variant> variants = op.weight.dtype == DType::bf16                  ? variantsOf<bf16, false>()
                                            : op.scales.granularity == WeightScales::block ? variantsOf<f8, true>()
                                                                                           : variantsOf<f8, false>();
  for (const Variant& variant : variants) context.load(variant.kernel);
  return [&context, op, scales, variants](int rows) {
    launchChoice(context, op, scales, rows, choose(context, op, rows, variants));
  };
}

}  // namespace octavo::cuda
