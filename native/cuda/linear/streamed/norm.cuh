// The norm before a streamed linear. Every block applies it for itself, which is quicker than one more kernel.
//
// An RMS norm's divisor is the same along K, so the finishers apply it. A layer norm measures its rows first.
#pragma once

#include "cuda/linear/streamed/input_window.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda::streamed {

inline int normBytes(const LinearOp& op) {
  return (bool(op.norm.weight) + bool(op.norm.bias)) * op.weight.columns * sizeof(bf16);
}

// From the multipliers' parts, the mean of a moment over the row of the token in slot lane / 4.
__device__ inline float meanOf(const Parameters& parameters, const MomentParts& parts) {
  const auto own = loadRun<kMultiplierWarps>(&parts[0][0] + lane() * kMultiplierWarps);
  float sum = reduceLanes<4>((own[0] + own[1]) + (own[2] + own[3]) + ((own[4] + own[5]) + (own[6] + own[7])), Sum{});
#pragma unroll
  for (int bit = 0; 1 << bit < kStreamedRows; bit++) {
    const float other = __shfl_xor_sync(kAllLanes, sum, 4 << bit);
    if (bit >= parameters.tokenBits) sum += other;
  }
  return sum * fastReciprocal(parameters.op.weight.columns);
}

// The multipliers' part. With a norm or without, the inputs come out boosted for widened weights.
template <typename Weight, bool kLayerNorm>
class FusedNorm {
  using Tile = WeightTile<Weight>;
  using Inputs = InputWindow<Weight>;
  static constexpr float kBoost = Tile::kWidened ? kPartnerBoost : 1;

 public:
  // Needs nothing of the previous kernel. The multipliers must synchronise before they go on.
  __device__ FusedNorm(const Parameters& parameters, int warp, Control& control, uint8_t* memory)
      : parameters_(parameters),
        op_(parameters.op),
        warp_(warp),
        control_(control),
        weights_(reinterpret_cast<bf16*>(memory + parameters.layout.norm)),
        biases_(weights_ + op_.weight.columns) {
    if (op_.norm.kind == Norm::none) return;
    const auto stage = [&](const Tensor& vector, bf16* target) {
#pragma unroll 2
      for (int column = (warp * kWarp + lane()) * 8; column < op_.weight.columns; column += kMultipliers * 8) {
        auto values = loadRun<8>(vector.row<float>(0) + column);
        for (int i = 0; i < 8; i++) values[i] *= kBoost;
        storeRun(target + column, values);
      }
    };
    stage(op_.norm.weight, weights_);
    if (kLayerNorm && op_.norm.bias) stage(op_.norm.bias, biases_);
  }

  // The first window is on its way before and after. bf16 inputs leave FP32 enough bits for a variance in one pass.
  __device__ void measure(Inputs& inputs, int rounds) {
    if constexpr (kLayerNorm) {
#pragma unroll 1
      for (int next = inputs.rounds();; next += inputs.rounds()) {
        addMoments(inputs.loaded);
        if (inputs.rounds() < rounds) inputs.request(next < rounds ? next : 0);
        if (next >= rounds) break;
      }
      partOf(control_.squares) = squares_, partOf(control_.sums) = sum_;
      syncThreads(kMeasured, kMultipliers);
      const float mean = meanOf(parameters_, control_.sums);
      factor_ = rsqrtf(fmaxf(meanOf(parameters_, control_.squares) - mean * mean, 0) + op_.norm.epsilon);
      shift_ = -mean * factor_;
    }
  }

  // To a window that has been loaded, from `column` on.
  __device__ void apply(Inputs::Chunks& chunks, int column, bool firstPass, bool lastWindow) {
    if (rms() && firstPass) {
      addMoments(chunks);
      if (lastWindow) partOf(control_.squares) = squares_, arriveAt(kMeasured, kMultipliers + kFinishers);
    }
    if (!kLayerNorm && !rms() && !Tile::kWidened) return;
#pragma unroll
    for (int load = 0; load < Tile::kParts; load++) {
      const int at = column + load * Inputs::kLoadColumns;
      const bool normalizes = op_.norm.kind != Norm::none && at < op_.weight.columns;
      const uint32_t plain = kLayerNorm ? 0 : packPair(kBoost, kBoost);
      Chunk weights{plain, plain, plain, plain}, biases{};
      if (normalizes) weights = pairsAt(weights_ + at);
      if (kLayerNorm && normalizes && op_.norm.bias) biases = pairsAt(biases_ + at);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        uint32_t& pair = chunks[load][i];
        pair = kLayerNorm ? layerNormed(pair, weights[i], biases[i]) : multiplyPairs(pair, weights[i]);
      }
    }
  }

 private:
  __device__ bool rms() const { return !kLayerNorm && op_.norm.kind == Norm::rms; }
  __device__ static Chunk pairsAt(const bf16* values) { return loadRun<4>(reinterpret_cast<const uint32_t*>(values)); }
  __device__ float& partOf(MomentParts& parts) const { return parts[lane() / 4][warp_ * 4 + lane() % 4]; }

  __device__ void addMoments(const Inputs::Chunks& chunks) {
    float2 squares{}, sums{};
#pragma unroll
    for (int i = 0; i < 4 * Tile::kParts; i++) {
      const auto [x, y] = unpackPair(chunks[i / 4][i % 4]);
      squares = {fmaf(x, x, squares.x), fmaf(y, y, squares.y)}, sums = {sums.x + x, sums.y + y};
    }
    squares_ += squares.x + squares.y, sum_ += sums.x + sums.y;
  }

  __device__ uint32_t layerNormed(uint32_t inputs, uint32_t weights, uint32_t biases) const {
    const float2 x = unpackPair(inputs), weight = unpackPair(weights), bias = unpackPair(biases);
    return packPair(fmaf(fmaf(x.x, factor_, shift_), weight.x, bias.x),
                    fmaf(fmaf(x.y, factor_, shift_), weight.y, bias.y));
  }

  const Parameters& parameters_;
  const LinearOp& op_;
  const int warp_;
  Control& control_;
  bf16 *const weights_, *const biases_;
  float squares_ = 0, sum_ = 0;
  float factor_, shift_;  // of the token that the lane loads
};

}  // namespace octavo::cuda::streamed
