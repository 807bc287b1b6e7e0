// The norm before a streamed linear. Every block applies it for itself, which is quicker than one more kernel.
#pragma once

#include "core/ops/linear.h"
#include "cuda/linear/streamed/input_window.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda::streamed {

inline int normBytes(const LinearOp& op) {
  return (bool(op.norm.weight) + bool(op.norm.bias)) * roundUp(op.weight.columns, kTileRowBytes) * sizeof(bf16);
}

// An RMS norm's divisor is the same along K, so it waits for the epilogue. A layer norm measures its rows first.
// Either way, the inputs come out boosted for widened weights.
template <typename Weight, bool kLayerNorm>
class FusedNorm {
  using Tile = WeightTile<Weight>;
  using Inputs = InputWindow<Weight>;
  static constexpr float kBoost = Tile::kWidened ? kPartnerBoost : 1;

 public:
  // Needs nothing of the previous kernel. The block must synchronise before it goes on.
  __device__ FusedNorm(const Parameters& parameters, Share share, Control& control, uint8_t* memory)
      : op_(parameters.op),
        rows_(parameters.rows),
        control_(control),
        weights_(reinterpret_cast<bf16*>(memory + parameters.layout.norm)),
        biases_(weights_ + share.depthTiles * Tile::kColumns) {
    if (op_.norm.kind == Norm::none) return;
    const auto stage = [&](const Tensor& vector, bf16* target, float factor) {
      for (int column = threadIdx.x * 8; column < share.depthTiles * Tile::kColumns; column += kThreads * 8) {
        auto values = column < op_.weight.columns ? loadRun<8>(vector.row<float>(0) + column) : Run<float, 8>{};
        for (int i = 0; i < 8; i++) values[i] *= factor;
        storeRun(target + column, values);
      }
    };
    stage(op_.norm.weight, weights_, kLayerNorm ? 1 : kBoost);
    if (kLayerNorm && op_.norm.bias) stage(op_.norm.bias, biases_, 1);
  }

  // The warps share the tokens out. bf16 inputs leave FP32 enough bits to take the variance in one pass.
  __device__ void measure() {
    if constexpr (kLayerNorm) {
      const int warp = warpIndex(), lane = threadIdx.x % kWarp, sharers = kWarps >> tokenBitsOf(rows_);
      const bf16* row = op_.input.row<bf16>(min(warp / sharers, rows_ - 1));
      float2 sums{};
      constexpr int kInFlight = 4;
      const int stride = sharers * kWarp * 8;
      for (int first = (warp % sharers * kWarp + lane) * 8; first < op_.weight.columns; first += kInFlight * stride) {
        Chunk chunks[kInFlight] = {};
#pragma unroll
        for (int i = 0; i < kInFlight; i++) {
          if (first + i * stride < op_.weight.columns) chunks[i] = pairsAt(row + first + i * stride);
        }
#pragma unroll
        for (int i = 0; i < 4 * kInFlight; i++) {
          const auto [x, y] = unpackPair(chunks[i / 4][i % 4]);
          sums = {sums.x + x + y, sums.y + x * x + y * y};
        }
      }
      sums = reduceLanes(sums, Sum{});
      if (lane == 0) control_.moments[warp] = sums;
      __syncthreads();
      sums = {};
#pragma unroll
      for (int source = 0; source < kWarps; source++) {
        if (source >= lane * sharers && source < (lane + 1) * sharers) sums = Sum{}(sums, control_.moments[source]);
      }
      const float share = fastReciprocal(op_.weight.columns);
      mean_ = sums.x * share;
      factor_ = rsqrtf(fmaxf(sums.y * share - mean_ * mean_, 0) + op_.norm.epsilon);
    }
  }

  // For eight inputs of one token, as they are dealt out. The whole warp must call.
  __device__ void apply(int load, int token, int column, Chunk& pairs, bool firstRound) {
    if constexpr (kLayerNorm) applyLayerNorm(token, column, pairs);
    if (!rms() && !Tile::kWidened) return;
    const uint32_t boost = packPair(kBoost, kBoost);
    const Chunk factors =
        rms() && column < op_.weight.columns ? pairsAt(weights_ + column) : Chunk{boost, boost, boost, boost};
    if (rms() && firstRound) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const auto [x, y] = unpackPair(pairs[i]);
        squares_[load] = fmaf(x, x, fmaf(y, y, squares_[load]));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) pairs[i] = multiplyPairs(pairs[i], factors[i]);
  }

  // After the first round along K. The block must synchronise before it calls sumScale.
  __device__ void publish() const {
    if (!rms()) return;
#pragma unroll
    for (int load = 0; load < Inputs::kLaneChunks; load++) {
      control_.squares[Inputs::loadedSlot(load)][threadIdx.x / kWarp] =
          reduceLanes<Inputs::kChunks>(squares_[load], Sum{});
    }
  }

  // What a token's sums still have to be multiplied by. The whole warp must call.
  __device__ float sumScale(int token) const {
    constexpr float kUnboost = Tile::kWidened ? kWidenedShrink / kPartnerBoost : 1;
    if (!rms()) return kUnboost;
    const int lane = threadIdx.x % kWarp, slot = lane / 4;
    const auto pair = loadRun<2>(&control_.squares[slot][lane % 4 * 2]);
    const float squares = reduceLanes((slot & (1 << tokenBitsOf(rows_)) - 1) == token ? pair[0] + pair[1] : 0, Sum{});
    return kUnboost * rsqrtf(__fdividef(squares, op_.weight.columns) + op_.norm.epsilon);
  }

 private:
  __device__ bool rms() const { return !kLayerNorm && op_.norm.kind == Norm::rms; }
  __device__ static Chunk pairsAt(const bf16* values) { return loadRun<4>(reinterpret_cast<const uint32_t*>(values)); }

  __device__ void applyLayerNorm(int token, int column, Chunk& pairs) const {
    const float mean = __shfl_sync(kAllLanes, mean_, token), factor = __shfl_sync(kAllLanes, factor_, token);
    if (column >= op_.weight.columns) return;
    const auto weights = pairsAt(weights_ + column), biases = op_.norm.bias ? pairsAt(biases_ + column) : Chunk{};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 x = unpackPair(pairs[i]), weight = unpackPair(weights[i]), bias = unpackPair(biases[i]);
      pairs[i] = packPair((x.x - mean) * factor * weight.x + bias.x, (x.y - mean) * factor * weight.y + bias.y);
    }
  }

  const LinearOp& op_;
  const int rows_;
  Control& control_;
  bf16 *const weights_, *const biases_;
  float squares_[Inputs::kLaneChunks] = {};
  float mean_, factor_;  // lane t has token t's
};

}  // namespace octavo::cuda::streamed
