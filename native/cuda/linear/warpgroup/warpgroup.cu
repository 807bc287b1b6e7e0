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

int stagesOf(const Context& context, const LinearOp& op, TileShape shape, bool outputsInRing = false) {
  const int sharedBytes = shape.blocksPerMultiprocessor() == 2 ? kHalfSharedBytes : context.sharedBytesPerBlock;
  const int fixedBytes = shape.sharedBytes(op, 0, outputsInRing);
  const int stageBytes = shape.sharedBytes(op, 1, outputsInRing) - fixedBytes;
  return std::min(kMaxRingTileBytes / shape.tileBytes, (sharedBytes - fixedBytes) / stageBytes);
}

// The next kernel's first weights would hold up this one's inputs, and later they fill the pause of its epilogue.
// With few inputs, it is worth more that both keep their places: see oneBlockEach.
bool holdsNextKernelBack(int rows) { return rows > 32; }
constexpr int kLeadStages = 7;

struct Choice {
  const Variant* variant;
  int tileTokens, splits, sharers;
  int blocks;
  double time;
};

// What a consumer takes over one depth tile, in nanoseconds. Sparse products are bound by filling shared memory.
double stageTime(const LinearOp& op, TileShape shape, int sharers) {
  const double tensorCores = 1.13 * shape.groups * shape.tokens;
  if (scaledByDepth(op.scales)) return 129 + shape.tokens * (0.75 * shape.groups + 0.23);
  if (op.weight.dtype == DType::groupedF8) return 250 + shape.tokens * (0.75 * shape.groups + 1);
  if (op.weight.dtype == DType::sparseF8)
    return std::max(shape.stageBytes() / 90.0, 90.0 + 30 * shape.groups + 60 * sharers);
  if (op.weight.dtype != DType::fp4) return tensorCores;
  return std::max(tensorCores + 60, 160 + 60 * shape.groups + 35 * sharers + 0.35 * shape.groups * shape.tokens);
}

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

  const double products = stageTime(op, shape, sharers);
  const double loads = 1.69 * (shape.weightBytes() / kTileRowBytes + double(tileTokens) / sharers);
  const double gathering = splits > 1 ? 380 + 7.8 * shape.tokens * shape.groups * (splits - 1) / splits : 0;
  const double epilogue = 9.2 * shape.tokens + gathering;
  const double block = waves * (ceilDivide(depthTiles, splits) * std::max(products, loads) + epilogue);
  // Blocks that share their weights with others fill their rings with less of the whole.
  const double rereading = rows <= 64 && tokenTiles > 1 ? 1.15 : 1;
  const double memory = rereading * (op.weight.rows / kTileRows) * depthTiles * shape.tileBytes / 3000 + epilogue;
  choice.time = std::max(block, memory) + 0.35 * std::min(block, memory);
  return choice;
}

Choice choose(const Context& context, const LinearOp& op, int rows, std::span<const Variant> variants,
              int fixedSplits = 0) {
  Choice best{.time = INFINITY};
  for (const Variant& variant : variants) {
    for (const auto [splits, sharers] : {std::pair{1, 1}, {1, 2}, {2, 1}, {3, 1}, {4, 1}}) {
      if (splits == 3 && !holdsNextKernelBack(rows)) continue;
      if (fixedSplits > 0 && splits != fixedSplits) continue;
      const Choice choice = estimate(context, op, rows, variant, splits, sharers);
      if (choice.time < best.time) best = choice;
    }
  }
  return best;
}

void launchChoice(Context& context, const LinearOp& op, InputScales scales, int rows, const Choice& choice) {
  const TileShape shape = choice.variant->shape;
  // The parts of a split K also pass through the ring.
  const bool outputsInRing =
      shape.wide() && choice.splits == 1 && stagesOf(context, op, shape, true) > stagesOf(context, op, shape);
  const int stages = stagesOf(context, op, shape, outputsInRing);
  const bool storesPieces = outputsInRing && choice.tileTokens == shape.tokens && outputTileRowBytes(op) == 128;
  const int leadStages = holdsNextKernelBack(rows) ? kLeadStages : 0;

  // Tiles are stored swizzled, so they are copied as they are, in the widest elements that a box allows.
  const size_t streamBytes = size_t(tilesAlongK(op.weight.dtype, op.weight.columns)) * shape.tileBytes;
  const CUtensorMap weightMap =
      makeTensorMap(op.weight.data, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                    {streamBytes / sizeof(uint64_t), size_t(op.weight.rows / kTileRows)}, streamBytes,
                    {shape.tileBytes / shape.weightBoxes() / sizeof(uint64_t), size_t(shape.rows() / kTileRows)},
                    CU_TENSOR_MAP_SWIZZLE_NONE);
  const auto mapOf = [&](const Tensor& tensor, size_t boxBytes, size_t boxTokens) -> CUtensorMap {
    if (!tensor || boxBytes == 0) return {};
    const size_t elementBytes = bytesOf(tensor.dtype);
    const auto swizzle = boxBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : boxBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                          : CU_TENSOR_MAP_SWIZZLE_32B;
    return makeTensorMap(tensor.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, {tensor.columns * elementBytes, size_t(rows)},
                         tensor.stride * elementBytes, {boxBytes, boxTokens}, swizzle);
  };
  Grid grid{dim3(choice.blocks), shape.threads(), size_t(shape.sharedBytes(op, stages, outputsInRing))};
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
                  mapOf(op.output, outputTileRowBytes(op), storesPieces ? kPieceTokens : choice.tileTokens), op, scales,
                  rows, choice.tileTokens, stages, outputsInRing, storesPieces, leadStages, choice.splits,
                  choice.sharers, sumFactor, 1 / op.outputScale, choice.blocks});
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
