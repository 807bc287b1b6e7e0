// A linear of up to 8 rows, whose cost is reading the weights.
//
// Each block owns a run of row tiles. One warp streams them through a ring in shared memory, starting before the
// previous kernel ends, so memory stays busy between kernels. Eight warps split each stage along K.
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/linear/weight_tile.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kConsumers = kConsumerWarps * kWarp;
constexpr int kStageBytes = kConsumerWarps * kTileBytes;
constexpr int kMaxStages = 5;
constexpr int kBatchTiles = 4;  // row tiles that share one load of the inputs
constexpr int kConsumerBarrier = 1;

struct Shared {
  float2 sums[kConsumerWarps][kBatchTiles][kStreamedRows][kRowGroup];  // a row and the one kRowGroup below
  float squares[kConsumerWarps][kStreamedRows];
  Barrier full[kMaxStages], empty[kMaxStages];
};

struct Parameters {
  LinearOp op;
  int rows;
  int stages;
  bool bulkCopies;
  float outputFactor;
};

// Stages come in this order: by batch of row tiles, then along K, then by row tile.
struct Share {
  int firstTile, endTile, depthTiles;
};

__device__ void produce(const Parameters& parameters, Share share, Shared& shared, uint32_t ring) {
  const int lane = threadIdx.x % kWarp;
  if (parameters.bulkCopies && lane != 0) return;
  const uint64_t policy = cachePolicy(true);
  RingCursor cursor;
  for (int batch = share.firstTile; batch < share.endTile; batch += kBatchTiles) {
    for (int depth = 0; depth < share.depthTiles; depth += kConsumerWarps) {
      const int bytes = min(kConsumerWarps, share.depthTiles - depth) * kTileBytes;
      for (int tile = batch; tile < min(batch + kBatchTiles, share.endTile); tile++) {
        const uint8_t* source = tileAt(parameters.op.weight, tile, depth);
        const uint32_t target = ring + cursor.stage * kStageBytes;
        Barrier& full = shared.full[cursor.stage];
        shared.empty[cursor.stage].wait(cursor.parity ^ 1);
        if (parameters.bulkCopies) {
          full.arriveExpecting(bytes);
          copyBulk(target, source, bytes, full, policy);
        } else {
          for (int at = lane * kChunkBytes; at < bytes; at += kWarp * kChunkBytes) copyOrZero(target + at, source + at);
          full.arriveWhenCopiesLand();
        }
        cursor.advance(parameters.stages);
      }
    }
  }
  if (!parameters.bulkCopies) awaitAllCopies();
}

// What a lane multiplies one depth tile by: inputs of token lane / 4, as bf16 pairs.
template <typename Weight, bool kBlockScaled>
struct LaneInputs {
  static constexpr int kChunks = WeightTile<Weight>::kLaneColumns / 8;
  static constexpr float kBoost = WeightTile<Weight>::kWidened ? kPartnerBoost : 1;

  Run<uint32_t, 4> chunks[kChunks];
  float2 scales[kBatchTiles];

  __device__ static int firstColumn(int depth) {
    return depth * WeightTile<Weight>::kColumns + threadIdx.x % 4 * WeightTile<Weight>::kLaneColumns;
  }

  __device__ void load(const Parameters& parameters, Share share, int batch, int depth) {
    const LinearOp& op = parameters.op;
    const int token = threadIdx.x % kWarp / 4;
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      const int column = firstColumn(depth) + 8 * i;
      chunks[i] = {};
      if (token < parameters.rows && column < op.weight.columns) {
        chunks[i] = loadRun<4>(reinterpret_cast<const uint32_t*>(op.input.row<bf16>(token) + column));
      }
    }
    if constexpr (kBlockScaled) {
#pragma unroll
      for (int i = 0; i < kBatchTiles; i++) {
        scales[i] = blockScalesOf(op, min(batch + i, share.endTile - 1), min(depth, share.depthTiles - 1));
      }
    }
  }

  __device__ float sumOfSquares() const {
    float2 sums{};
#pragma unroll
    for (int i = 0; i < kChunks * 4; i++) {
      const float2 pair = unpackPair(chunks[i / 4][i % 4]);
      sums = {fmaf(pair.x, pair.x, sums.x), fmaf(pair.y, pair.y, sums.y)};
    }
    return sums.x + sums.y;
  }

  // `gains` holds the norm's weights, already boosted; null when there is no norm.
  __device__ void applyGains(const uint32_t* gains, int depth) {
    const uint32_t boost = packPair(kBoost, kBoost);
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      const auto factors =
          gains ? loadRun<4>(gains + firstColumn(depth) / 2 + 4 * i) : Run<uint32_t, 4>{boost, boost, boost, boost};
      for (int j = 0; j < 4; j++) chunks[i][j] = multiplyPairs(chunks[i][j], factors[j]);
    }
  }

  __device__ void multiply(const WeightTile<Weight>& weights, int tile, float (&sums)[4]) const {
    float part[4] = {};
#pragma unroll
    for (int step = 0; step < WeightTile<Weight>::kSteps; step++) {
      uint32_t a[4];
      weights.operand(step, a);
      multiplyAdd(kBlockScaled ? part : sums, a, chunks[step / 2][step % 2 * 2], chunks[step / 2][step % 2 * 2 + 1]);
    }
    if constexpr (kBlockScaled) addScaled(sums, part, scales[tile]);
  }
};

__device__ void stageGains(const LinearOp& op, int paddedColumns, float boost, uint32_t* gains) {
  for (int column = threadIdx.x * 8; column < paddedColumns; column += kConsumers * 8) {
    auto weights = column < op.weight.columns ? loadRun<8>(op.norm.weight.row<float>(0) + column) : Run<float, 8>{};
    for (int i = 0; i < 8; i++) weights[i] *= boost;
    storeRun(reinterpret_cast<bf16*>(gains) + column, weights);
  }
  syncThreads(kConsumerBarrier, kConsumers);
}

// An RMS norm's divisor is the same along K, so it waits for the epilogue and costs no pass of its own.
template <typename Weight, bool kBlockScaled>
__device__ void consume(const Parameters& parameters, Share share, Shared& shared, const uint8_t* ring,
                        uint32_t* gains) {
  using Inputs = LaneInputs<Weight, kBlockScaled>;
  const LinearOp& op = parameters.op;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  // In the epilogue a thread has one row pair of one tile, for one token.
  const int myPair = threadIdx.x % kRowGroup, myTile = threadIdx.x / kRowGroup % kBatchTiles, myToken = warp;
  const auto epilogueOf = [&](int batch) {
    return Epilogue<1>(op, batch + myTile < share.endTile ? (batch + myTile) * kTileRows + myPair : op.weight.rows);
  };

  Epilogue<1> epilogue = epilogueOf(share.firstTile);
  if constexpr (kBlockScaled) {
    const float* scales = op.scales.values.row<float>(2 * share.firstTile);
    const int count = 2 * (share.endTile - share.firstTile) * share.depthTiles;
    for (int i = threadIdx.x * 8; i < count; i += kConsumers * 8) prefetchToL2(scales + i);
  }
  if (gains) stageGains(op, share.depthTiles * WeightTile<Weight>::kColumns, Inputs::kBoost, gains);
  awaitEarlierKernels();

  Inputs next;
  next.load(parameters, share, share.firstTile, warp);
  RingCursor cursor;
  float squares = 0;
  for (int batch = share.firstTile; batch < share.endTile; batch += kBatchTiles) {
    if (batch != share.firstTile) epilogue = epilogueOf(batch);
    const auto residual = epilogue.loadResidual(op, min(myToken, parameters.rows - 1));
    float sums[kBatchTiles][4] = {};
    for (int depth = warp; depth - warp < share.depthTiles; depth += kConsumerWarps) {
      Inputs inputs = next;
      const bool lastDepth = depth - warp + kConsumerWarps >= share.depthTiles;
      next.load(parameters, share, lastDepth ? batch + kBatchTiles : batch, lastDepth ? warp : depth + kConsumerWarps);
      const bool inside = depth < share.depthTiles;
      if (gains && batch == share.firstTile) squares += inputs.sumOfSquares();
      if (inside) inputs.applyGains(gains, depth);
#pragma unroll
      for (int tile = 0; tile < kBatchTiles; tile++) {
        if (batch + tile >= share.endTile) break;
        shared.full[cursor.stage].wait(cursor.parity);
        if (inside) {
          WeightTile<Weight> weights;
          weights.load(ring + cursor.stage * kStageBytes + warp * kTileBytes);
          inputs.multiply(weights, tile, sums[tile]);
        }
        __syncwarp();
        if (lane == 0) shared.empty[cursor.stage].arrive();
        cursor.advance(parameters.stages);
      }
    }

    if (batch == share.firstTile) {
      squares = reduceLanes<4>(squares, Sum{});
      if (lane % 4 == 0) shared.squares[warp][lane / 4] = squares;
    } else {
      syncThreads(kConsumerBarrier, kConsumers);  // the last batch's sums have been read
    }
#pragma unroll
    for (int i = 0; i < 2 * kBatchTiles; i++) {
      const int token = lane % 4 * 2 + i % 2;
      if (token < parameters.rows)
        shared.sums[warp][i / 2][token][lane / 4] = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
    }
    syncThreads(kConsumerBarrier, kConsumers);
    if (myToken >= parameters.rows) continue;

    Epilogue<1>::Halves totals = {};
    float totalSquares = 0;
#pragma unroll
    for (int source = 0; source < kConsumerWarps; source++) {
      const float2 pair = shared.sums[source][myTile][myToken][myPair];
      totals[0][0] += pair.x, totals[1][0] += pair.y;
      totalSquares += shared.squares[source][myToken];
    }
    float rowScale = WeightTile<Weight>::kWidened ? kWidenedShrink / kPartnerBoost : 1;
    if (gains) rowScale *= rsqrtf(__fdividef(totalSquares, op.weight.columns) + op.norm.epsilon);
    epilogue.store(op, myToken, totals, rowScale, residual, parameters.outputFactor);
  }
}

// 96 registers let two blocks of nine warps share a multiprocessor.
template <typename Weight, bool kBlockScaled>
__global__ void __maxnreg__(96) streamedGemm(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(128) uint8_t ring[];
  auto& shared = *reinterpret_cast<Shared*>(ring + parameters.stages * kStageBytes);
  const LinearOp& op = parameters.op;
  const int rowTiles = op.weight.rows / kTileRows;
  const Share share{static_cast<int>(rowTiles * blockIdx.x / gridDim.x),
                    static_cast<int>(rowTiles * (blockIdx.x + 1) / gridDim.x),
                    tilesAlongK(op.weight.dtype, op.weight.columns)};
  if (threadIdx.x < parameters.stages) {
    shared.full[threadIdx.x].initialize(parameters.bulkCopies ? 1 : kWarp);
    shared.empty[threadIdx.x].initialize(kConsumerWarps);
  }
  __syncthreads();
  letNextKernelStart();
  if (threadIdx.x >= kConsumers) {
    produce(parameters, share, shared, sharedAddress(ring));
  } else {
    auto* gains = op.norm.kind == Norm::rms ? reinterpret_cast<uint32_t*>(&shared + 1) : nullptr;
    consume<Weight, kBlockScaled>(parameters, share, shared, ring, gains);
  }
}

}  // namespace

RowLaunch compileStreamedGemm(Context& context, const LinearOp& op) {
  static_assert(sizeof(Shared) % kChunkBytes == 0);
  const auto kernel = context.load(op.weight.dtype == DType::bf16                 ? streamedGemm<bf16, false>
                                   : op.scales.granularity == WeightScales::block ? streamedGemm<f8, true>
                                                                                  : streamedGemm<f8, false>);
  const int rowTiles = op.weight.rows / kTileRows;
  const int tilesPerBlock = ceilDivide(rowTiles, context.multiprocessors);
  const int gainBytes = op.norm.kind == Norm::rms ? roundUp(op.weight.columns, kTileRowBytes) * sizeof(bf16) : 0;
  const int fixedBytes = sizeof(Shared) + gainBytes;
  const int stages =
      std::min({kMaxStages, (std::min(kHalfSharedBytes, context.sharedBytesPerBlock) - fixedBytes) / kStageBytes,
                tilesPerBlock * ceilDivide(tilesAlongK(op.weight.dtype, op.weight.columns), kConsumerWarps)});
  const Grid grid{dim3(ceilDivide(rowTiles, tilesPerBlock)), kConsumers + kWarp,
                  size_t(stages * kStageBytes + fixedBytes)};
  return [&context, op, kernel, grid, stages](int rows) {
    context.launch(kernel, grid, {op, rows, stages, context.hopper, 1 / op.outputScale});
  };
}

}  // namespace octavo::cuda
