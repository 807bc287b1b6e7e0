// A linear of many rows on any card from Ampere on: bf16 inputs, with narrower weights widened in registers.
//
// A block multiplies 128 weight rows by 64 tokens. The tokens go through shared memory; each warp reads its
// own row tile straight from memory, one depth tile ahead.
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTokens = 64;
constexpr int kTokenTiles = kTokens / 8;

template <typename Weight>
struct InputTile {
  static constexpr int kChunks = WeightTile<Weight>::kColumns / 8;

  // [token][part][lane % 4]: the four lanes of a token read side by side, and the padding
  // moves the next token to the other banks.
  Chunk chunks[kTokens][kChunks + 4];

  __device__ void load(const LinearOp& op, int firstToken, int rows, int depth) {
    for (int i = threadIdx.x; i < kTokens * kChunks; i += kThreads) {
      const int token = i / kChunks, chunk = i % kChunks, column = (depth * kChunks + chunk) * 8;
      const bool present = firstToken + token < rows && column < op.weight.columns;
      copyOrZero(sharedAddress(&chunks[token][WeightTile<Weight>::placeOf(chunk)]),
                 present ? op.input.row<bf16>(firstToken + token) + column : op.input.data, present);
    }
    commitCopies();
  }
};

template <typename Weight, bool kScaledByDepth>
__global__ void __launch_bounds__(kThreads) genericGemm(const __grid_constant__ LinearOp op, int rows) {
  using Tile = WeightTile<Weight>;
  __shared__ InputTile<Weight> inputs[2];
  const int lane = threadIdx.x % kWarp, firstToken = blockIdx.x * kTokens;
  const int myTile = blockIdx.y * kWarps + threadIdx.x / kWarp;
  const int readTile = min(myTile, op.weight.rows / kTileRows - 1);
  const int depthTiles = tilesAlongK(op.weight.dtype, op.weight.columns);
  awaitEarlierKernels();

  Tile next;
  next.load(tileAt(op.weight, readTile, 0));
  inputs[0].load(op, firstToken, rows, 0);
  float sums[kTokenTiles][4] = {};
  for (int depth = 0; depth < depthTiles; depth++) {
    typename Tile::Part parts[Tile::kParts];
#pragma unroll
    for (int i = 0; i < Tile::kParts; i++) {
      parts[i] = next.decode(i);
      if constexpr (Tile::kWidened) parts[i].restoreSize();
    }
    const float2 scales = kScaledByDepth ? depthScalesOf(op.scales, readTile, depth) : float2{};
    awaitCopies<0>();
    __syncthreads();
    if (depth + 1 < depthTiles) {
      next.load(tileAt(op.weight, readTile, depth + 1));
      inputs[(depth + 1) % 2].load(op, firstToken, rows, depth + 1);
    }
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; tile++) {
      if (firstToken + 8 * tile >= rows) break;
      float products[4] = {};
#pragma unroll
      for (int i = 0; i < Tile::kParts; i++) {
        Chunk chunk = inputs[depth % 2].chunks[8 * tile + lane / 4][4 * i + lane % 4];
        Tile::arrange(chunk);
        parts[i].multiplyAdd(kScaledByDepth ? products : sums[tile], chunk);
      }
      if constexpr (kScaledByDepth) addScaled(sums[tile], products, scales);
    }
  }

  const Epilogue epilogue(op, myTile * kTileRows + lane / 4);
  epilogue.apply(op, op.gated, sums, 1);
  const float outputFactor = 1 / op.outputScale;
#pragma unroll
  for (int i = 0; i < 2 * kTokenTiles; i++) {
    const int token = firstToken + i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (token >= rows) continue;
    const float* run = sums[i / 2] + i % 2;
    epilogue.store(op, token, run[0], run[2], epilogue.loadResidual(op, token), outputFactor);
  }
}

}  // namespace

RowLaunch compileGenericGemm(Context& context, const LinearOp& op) {
  const auto kernel =
      context.load(pickForWeights(op.weight.dtype, op.scales, [&]<typename Weight, bool kScaledByDepth> {
        return genericGemm<Weight, kScaledByDepth>;
      }));
  return [&context, op, kernel](int rows) {
    const dim3 blocks(ceilDivide(rows, kTokens), ceilDivide(op.weight.rows, kWarps * kTileRows));
    context.launch(kernel, {blocks, kThreads}, op, rows);
  };
}

}  // namespace octavo::cuda
