// Chooses the wgmma kernel's tile, and how blocks cooperate, for a linear's shape.
#include <cmath>
#include <span>

#include "core/ops/linear.h"
#include "cuda/linear/warpgroup/variants.h"
#include "cuda/linear/weight_tile.cuh"
#include "cuda/tensor_map.h"

namespace octavo::cuda {
namespace {

using Variant = WarpgroupVariant;

int stagesOf(const Context& context, const LinearOp& op, TileShape shape) {
  const int sharedBytes = shape.blocksPerMultiprocessor() == 2 ? kHalfSharedBytes : context.sharedBytesPerBlock;
  const int fixedBytes = shape.sharedBytes(op, 0), stageBytes = shape.sharedBytes(op, 1) - fixedBytes;
  return std::min(kMaxRingTileBytes / shape.tileBytes, (sharedBytes - fixedBytes) / stageBytes);
}

struct Choice {
  const Variant* variant;
  int tileTokens, splits, sharers;
  int blocks;
  double time;
};

// In nanoseconds, fitted to a sweep of every choice over nine shapes on an H100. Its pick averages 3% off the best.
Choice estimate(const Context& context, const LinearOp& op, int rows, const Variant& variant, int splits, int sharers) {
  const TileShape shape = variant.shape;
  const int clusterSize = splits * sharers, depthTiles = tilesAlongK(op.weight.dtype, op.weight.columns);
  // Multiprocessors come in groups of 16 or 18, so larger clusters leave some unused.
  const int residentClusters = (clusterSize > 2 ? context.multiprocessors - 12 : context.multiprocessors) / clusterSize;
  // Each sharer's copy must start on a run of 8 tokens.
  const int tokenTiles = ceilDivide(rows, shape.tokens),
            tileTokens = roundUp(ceilDivide(rows, tokenTiles), 8 * sharers);
  const int tiles = ceilDivide(op.weight.rows, shape.rows() * sharers) * tokenTiles;
  const int waves = ceilDivide(tiles, residentClusters);
  Choice choice{&variant, tileTokens, splits, sharers, (splits > 1 ? tiles : ceilDivide(tiles, waves)) * clusterSize,
                INFINITY};
  const bool partsFit = (splits - 1) * shape.partBytes() <= stagesOf(context, op, shape) * shape.stageBytes();
  if (splits > 1 && ((waves > 1 && !context.deterministic) || depthTiles < splits || !partsFit)) return choice;

  const double tensorCores = (op.weight.dtype == DType::sparseF8 ? 0.7 : 1.13) * shape.groups * shape.tokens;
  const double products = scaledByDepth(op.scales)        ? 129 + shape.tokens * (0.75 * shape.groups + 0.23)
                          : op.weight.dtype == DType::fp4 ? std::max(tensorCores, 60.0 + 80 * shape.groups)
                                                          : tensorCores;
  const double loads = 1.69 * (shape.weightBytes() / kTileRowBytes + double(tileTokens) / sharers);
  const double gathering = splits > 1 ? 380 + 7.8 * shape.tokens * shape.groups * (splits - 1) / splits : 0;
  const double epilogue = 9.2 * shape.tokens + gathering;
  const double block = waves * (ceilDivide(depthTiles, splits) * std::max(products, loads) + epilogue);
  const double memory = double(op.weight.rows / kTileRows) * depthTiles * shape.tileBytes / 3000 + epilogue;
  choice.time = std::max(block, memory) + 0.35 * std::min(block, memory);
  return choice;
}

Choice choose(const Context& context, const LinearOp& op, int rows, std::span<const Variant> variants,
              int fixedSplits = 0) {
  Choice best{.time = INFINITY};
  for (const Variant& variant : variants) {
    for (const auto [splits, sharers] : {std::pair{1, 1}, {1, 2}, {2, 1}, {4, 1}}) {
      if (fixedSplits > 0 && splits != fixedSplits) continue;
      const Choice choice = estimate(context, op, rows, variant, splits, sharers);
      if (choice.time < best.time) best = choice;
    }
  }
  return best;
}

void launchChoice(Context& context, const LinearOp& op, InputScales scales, int rows, const Choice& choice) {
  const TileShape shape = choice.variant->shape;
  const int stages = stagesOf(context, op, shape);

  // Tiles are stored swizzled, so they are copied as they are, in the widest elements that a box allows.
  const size_t streamBytes = size_t(tilesAlongK(op.weight.dtype, op.weight.columns)) * shape.tileBytes;
  const CUtensorMap weightMap =
      makeTensorMap(op.weight.data, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                    {streamBytes / sizeof(uint64_t), size_t(op.weight.rows / kTileRows)}, streamBytes,
                    {shape.tileBytes / sizeof(uint64_t), size_t(shape.rows() / kTileRows)}, CU_TENSOR_MAP_SWIZZLE_NONE);
  const auto mapOf = [&](const Tensor& tensor, size_t boxBytes, size_t boxTokens) -> CUtensorMap {
    if (!tensor || boxBytes == 0) return {};
    const size_t elementBytes = bytesOf(tensor.dtype);
    const auto swizzle = boxBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : boxBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                          : CU_TENSOR_MAP_SWIZZLE_32B;
    return makeTensorMap(tensor.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, {tensor.columns * elementBytes, size_t(rows)},
                         tensor.stride * elementBytes, {boxBytes, boxTokens}, swizzle);
  };
  Grid grid{dim3(choice.blocks), shape.threads(), size_t(shape.sharedBytes(op, stages))};
  const int cluster = choice.splits * choice.sharers;
  if (shape.blocksPerMultiprocessor() == 2 && cluster <= 2 && choice.blocks <= context.multiprocessors) {
    grid = context.oneBlockEach(shape.threads());
  }
  grid.cluster = cluster;
  const float sumFactor = (op.quantize.granularity == InputQuantization::fixed ? op.quantize.scale : 1) *
                          (op.weight.dtype == DType::fp4 ? kFp4Divisor : 1);
  context.launch(choice.variant->kernel, grid,
                 {weightMap, mapOf(op.input, kTileRowBytes, choice.tileTokens / choice.sharers),
                  mapOf(op.residual, outputTileRowBytes(op), choice.tileTokens),
                  mapOf(op.output, outputTileRowBytes(op), choice.tileTokens), op, scales, rows, choice.tileTokens,
                  stages, choice.splits, choice.sharers, sumFactor, 1 / op.outputScale, choice.blocks});
}

}  // namespace

RowLaunch compileWarpgroupGemm(Context& context, const LinearOp& op, InputScales scales) {
  const std::vector<Variant> variants =
      pickForWeights(op.weight.dtype, op.scales,
                     [&]<typename Weight, bool kScaledByDepth> { return warpgroupVariants<Weight, kScaledByDepth>(); });
  for (const Variant& variant : variants) context.load(variant.kernel);
  // Only the splits change the order along K. More than two would cost a large step more than they save a small one.
  const int fixedSplits = context.deterministic ? std::min(choose(context, op, 1, variants).splits, 2) : 0;
  return [&context, op, scales, variants, fixedSplits](int rows) {
    launchChoice(context, op, scales, rows, choose(context, op, rows, variants, fixedSplits));
  };
}

}  // namespace octavo::cuda
