// A linear of up to 8 rows, whose cost is reading the weights.
//
// Each block owns some row tiles, and its eight warps take turns at the depth tiles. The tiles stream
// through a ring in shared memory, starting before the previous kernel ends, so memory stays busy between kernels.
#include "core/ops/linear.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/streamed/input_window.cuh"
#include "cuda/linear/streamed/norm.cuh"
#include "cuda/linear/streamed/weight_ring.cuh"

namespace octavo::cuda {
namespace {

using namespace streamed;

template <typename Weight, bool kScaledByDepth, bool kLayerNorm>
class StreamedGemm {
  using Tile = WeightTile<Weight>;
  using Inputs = InputWindow<Weight>;

 public:
  __device__ StreamedGemm(const Parameters& parameters, Share share, Control& control, uint8_t* memory)
      : parameters_(parameters), op_(parameters.op), share_(share), control_(control), memory_(memory) {}

  __device__ void run() {
    WeightRing<Weight, kScaledByDepth> ring(parameters_, share_, control_, memory_);
    ring.start();
    Inputs inputs(parameters_, share_, memory_);
    Epilogue epilogue = epilogueOf(0);
    FusedNorm<Weight, kLayerNorm> norm(parameters_, share_, control_, memory_);
    __syncthreads();
    awaitEarlierKernels();
    inputs.request(0);
    ring.fillRest();
    norm.measure();
    for (int batch = 0; batch < share_.tiles; batch += kBatchTiles) {
      const bool first = batch == 0;
      if (!first) epilogue = epilogueOf(batch);
      const auto residual = epilogue.loadResidual(op_, min(warp(), parameters_.rows - 1));
      float sums[kBatchTiles][4] = {};
#pragma unroll 1
      for (int depth = warp(); depth < share_.depthTiles; depth += kWarps) {
        typename Inputs::Operands operands;
        inputs.take(depth - warp(), first, operands, [&](int load, int token, int column, Chunk& chunk) {
          norm.apply(load, token, column, chunk, first);
        });
#pragma unroll
        for (int part = 0; part < Tile::kParts; part++) Tile::arrange(operands[part]);
#pragma unroll
        for (int tile = 0; tile < kBatchTiles; tile++) {
          if (batch + tile >= share_.tiles) break;
          float2 scales{1, 1};
          const Tile weights = ring.take(scales);
          multiply(weights, scales, operands, sums[tile]);
        }
      }
      if (idlesInLastRound()) {
        float2 unused;
#pragma unroll 1
        for (int tile = batch; tile < min(batch + kBatchTiles, share_.tiles); tile++) ring.take(unused);
      }
      if (first) norm.publish();
      if (!first) __syncthreads();  // the last batch's sums have been read
      publish(sums);
      __syncthreads();
      if (warp() < parameters_.rows) finish(epilogue, norm.sumScale(warp()), residual);
    }
  }

 private:
  __device__ int warp() const { return warp_; }
  __device__ static int lane() { return threadIdx.x % kWarp; }

  // Such a warp still has to take its turns in the ring.
  __device__ bool idlesInLastRound() const { return warp() > (share_.depthTiles - 1) % kWarps; }

  __device__ TokenSums& sumsOf(int token) const {
    return reinterpret_cast<TokenSums*>(memory_ + parameters_.layout.sums)[token];
  }

  // In the epilogue a warp has one token, and a lane one row pair of the batch.
  __device__ Epilogue epilogueOf(int batch) const {
    const int tile = batch + lane() / kRowGroup;
    return Epilogue(op_, tile < share_.tiles ? Share::rowTile(tile) * kTileRows + lane() % kRowGroup : op_.weight.rows);
  }

  __device__ static void multiply(const Tile& weights, float2 scales, const Inputs::Operands& operands,
                                  float (&sums)[4]) {
    if constexpr (kCompressed<Weight>) {
      // Decoding a part takes as long as the product before it.
#pragma unroll
      for (int part = 0; part < Tile::kParts; part++) weights.decode(part).multiplyAdd(sums, operands[part]);
    } else {
      float chains[2][4] = {};  // two, to halve the latency
#pragma unroll
      for (int part = 0; part < Tile::kParts; part++)
        weights.decode(part).multiplyAdd(chains[part % 2], operands[part]);
      addScaled(sums, chains[0], scales), addScaled(sums, chains[1], scales);
    }
  }

  __device__ void publish(const float (&sums)[kBatchTiles][4]) const {
#pragma unroll
    for (int column = 0; column < 2; column++) {
      const int token = lane() % 4 * 2 + column;
      if (token >= parameters_.rows) break;
#pragma unroll
      for (int tile = 0; tile < kBatchTiles; tile++) {
        sumsOf(token).pairs[warp()][tile][lane() / 4] = {sums[tile][column], sums[tile][column + 2]};
      }
    }
  }

  __device__ void finish(const Epilogue& epilogue, float scale, Run<bf16, 2> residual) const {
    const int token = warp();
    float totals[1][2] = {};
#pragma unroll
    for (int source = 0; source < kWarps; source++) {
      const float2 pair = sumsOf(token).pairs[source][lane() / kRowGroup][lane() % kRowGroup];
      totals[0][0] += pair.x, totals[0][1] += pair.y;
    }

    epilogue.apply(op_, op_.gated, totals, scale);
    epilogue.store(op_, token, totals[0][0], totals[0][1], residual, parameters_.outputFactor);
  }

  const Parameters& parameters_;
  const LinearOp& op_;
  const Share share_;
  Control& control_;
  uint8_t* const memory_;
  const int warp_ = warpIndex();
};

template <typename Weight, bool kScaledByDepth, bool kLayerNorm>
__global__ void __launch_bounds__(kThreads, 2) streamedGemm(const __grid_constant__ Parameters parameters) {
  uint8_t* const memory = dynamicSharedMemory();
  auto& control = *reinterpret_cast<Control*>(memory + parameters.layout.control);
  const LinearOp& op = parameters.op;
  const int rowTiles = op.weight.rows / kTileRows;
  const Share share{ceilDivide<int>(rowTiles - blockIdx.x, gridDim.x), tilesAlongK(op.weight.dtype, op.weight.columns)};

  letNextKernelStart();
  StreamedGemm<Weight, kScaledByDepth, kLayerNorm>(parameters, share, control, memory).run();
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
  const int inputBytes = kWarps * InputWindow<f8>::kBytes;
  const int sumBytes = rows * sizeof(TokenSums);
  const int mostStages = isCompressed(op.weight.dtype) ? kMaxStages : 5;  // about 80 KB
  const int stages =
      std::min<int>(mostStages, (sharedBytes - inputBytes - sumBytes - normBytes(op) - sizeof(Control)) / stageBytes);
  const int inputs = stages * stageBytes;
  return {stages, inputs, inputs + inputBytes, inputs + inputBytes + sumBytes,
          inputs + inputBytes + sumBytes + normBytes(op)};
}

}  // namespace

RowLaunch compileStreamedGemm(Context& context, const LinearOp& op) {
  const Variant variant = variantFor(op);
  context.load(variant.kernel);
  return [&context, op, variant](int rows) {
    const Grid grid = context.oneBlockEach(kThreads);
    const Layout layout = layOut(op, rows, variant.stageBytes, grid.sharedBytes);
    context.launch(variant.kernel, grid, {op, layout, rows, context.hopper, 1 / op.outputScale});
  };
}

}  // namespace octavo::cuda
