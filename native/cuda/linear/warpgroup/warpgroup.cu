// Launches the wgmma kernel.
#include "cuda/linear/warpgroup/choice.cuh"
#include "cuda/tensor_map.h"

namespace octavo::cuda {
namespace {

CUtensorMap mapRows(const Tensor& tensor, size_t rows, size_t boxBytes, size_t boxRows) {
  if (!tensor || boxBytes == 0) return {};
  const size_t elementBytes = bytesOf(tensor.dtype);
  const auto swizzle = boxBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : boxBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                        : CU_TENSOR_MAP_SWIZZLE_32B;
  return makeTensorMap(tensor.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, {tensor.columns * elementBytes, rows},
                       tensor.stride * elementBytes, {boxBytes, boxRows}, swizzle);
}

// What memory delivers in a multiprocessor's cycle: about 93% of its two transfers a clock.
double memoryBytesPerCycle() {
  const auto attribute = [](cudaDeviceAttr name) {
    int device, value;
    check(cudaGetDevice(&device), "describing the card");
    check(cudaDeviceGetAttribute(&value, name, device), "describing the card");
    return double(value);
  };
  static thread_local const double bytes = 0.93 * 2 * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 *
                                           attribute(cudaDevAttrMemoryClockRate) / attribute(cudaDevAttrClockRate);
  return bytes;
}

struct Ring {
  int stages;
  bool holdsOutputs;
};

// As deep as it can be, since it fills while earlier kernels end. What a block cannot use is left to its neighbours.
Ring ringFor(const Context& context, const LinearOp& op, const Choice& choice) {
  const TileShape shape = choice.variant->shape;
  constexpr int kSmallKernelBytes = 4 * 1024;
  const int bytes = context.sharedBytesPerBlock - (shape.wide() ? 0 : kSmallKernelBytes);
  // The parts of a split K also pass through the ring.
  if (shape.wide() && choice.splits == 1 && shape.stagesIn(bytes, op, true) > shape.stagesIn(bytes, op, false)) {
    return {shape.stagesIn(bytes, op, true), true};
  }
  const int used = choice.waves * ceilDivide(tilesAlongK(op.weight.dtype, op.weight.columns), choice.splits);
  return {std::max(std::min(shape.stagesIn(bytes, op, false), used), shape.stagesForParts(choice.splits)), false};
}

void launch(Context& context, const LinearOp& op, InputScales scales, int rows, const Choice& choice) {
  const TileShape shape = choice.variant->shape;
  const Ring ring = ringFor(context, op, choice);
  const int depthTiles = tilesAlongK(op.weight.dtype, op.weight.columns);
  // 16 MB at usual depths. Weights leave L2 first only if that lets a band stay: blocks also share them through it.
  const int bandTiles =
      std::min(ceilDivide(shape.wide() && depthTiles > 32 ? 2048 : 4096, shape.tokens), choice.tokenTiles);
  const bool bandStays = size_t(bandTiles) * choice.tileTokens * depthTiles * kTileRowBytes <= 32 << 20;
  const int streams = std::min(choice.blocks(), context.multiprocessors) / bandTiles;
  // A pass that finds dynamic scales is soon held up. Without one, the first weights may run a little ahead of memory.
  const double pace = memoryBytesPerCycle() * (scales ? 1 : 1.3);
  // With many inputs, the next kernel's first weights would hold them up. Later, they fill the pause of the epilogue.
  const int leadStages = rows > 32 ? 7 : 0;
  const float inputScale = op.quantize.granularity == InputQuantization::fixed ? op.quantize.scale : 1;

  WarpgroupParameters parameters{.weightMap = mapWeights(op.weight, shape.rows() / kTileRows),
                                 .inputMap = mapRows(op.input, rows, kTileRowBytes, choice.tileTokens / choice.sharers),
                                 .residualMap = mapRows(op.residual, rows, outputTileRowBytes(op), choice.tileTokens),
                                 .outputMap = mapRows(op.output, rows, outputTileRowBytes(op), choice.tileTokens),
                                 .clusters = choice.clusters,
                                 .splits = choice.splits,
                                 .sharers = choice.sharers,
                                 .weightSpans = choice.weightSpans,
                                 .tokenTiles = choice.tokenTiles,
                                 .bandTiles = bandTiles,
                                 .tileTokens = choice.tileTokens,
                                 .stages = ring.stages,
                                 .stageCycles = int(streams * shape.weightBytes() / pace),
                                 .leadStages = leadStages,
                                 .outputsInRing = ring.holdsOutputs,
                                 .weightsLeaveFirst = bandStays,
                                 .rows = rows,
                                 .sumFactor = inputScale * (op.weight.dtype == DType::fp4 ? kFp4Divisor : 1),
                                 .outputFactor = 1 / op.outputScale,
                                 .inputScales = scales,
                                 .op = op};
  for (int split = 0; split <= choice.splits; split++)
    parameters.depthBounds[split] = depthTiles * split / choice.splits;
  // The blocks of a large cluster would crowd onto few multiprocessors, if two fitted on one.
  const int cluster = choice.splits * choice.sharers;
  const size_t sharedBytes = std::max(shape.sharedBytes(op, ring.stages, ring.holdsOutputs),
                                      cluster > 2 ? context.sharedBytesPerBlock / 2 + 1 : 0);
  context.launch(choice.variant->kernel, {dim3(choice.blocks()), shape.threads(), sharedBytes, cluster}, parameters);
}

}  // namespace

RowLaunch compileWarpgroupGemm(Context& context, const LinearOp& op, InputScales scales) {
  const std::vector<WarpgroupVariant> variants =
      pickForWeights(op.weight.dtype, op.scales,
                     [&]<typename Weight, bool kScaledByDepth> { return warpgroupVariants<Weight, kScaledByDepth>(); });
  for (const WarpgroupVariant& variant : variants) context.load(variant.kernel);
  // Only the splits change the order along K. More than two would cost a large step more than they save a small one.
  const int fixedSplits = context.deterministic ? std::min(Chooser(context, op, 1).choose(variants, 0).splits, 2) : 0;
  return [&context, op, scales, variants, fixedSplits](int rows) {
    launch(context, op, scales, rows, Chooser(context, op, rows).choose(variants, fixedSplits));
  };
}

}  // namespace octavo::cuda
