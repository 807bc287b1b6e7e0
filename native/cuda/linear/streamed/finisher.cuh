// The multipliers' sums, added up and written out. A finishing warp has one tile of each batch, and waits with all else
// ready: what it does after the sums come delays the next kernel.
#pragma once

#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/streamed/norm.cuh"

namespace octavo::cuda::streamed {

// A batch's sums in shared memory, as tensor cores leave them: lane l has tokens 2 (l % 4) and the next. A lane with
// no live token has no place.
class BatchSums {
  static constexpr int kPairStride = kBatchTiles * kMultiplierWarps * kRowGroup;

 public:
  using Four = Run<float, 4>;

  static int bytes(int rows) { return ceilDivide(rows, 2) * kPairStride * sizeof(Four); }
  __device__ static int firstToken() { return lane() % 4 * 2; }

  // The XOR spreads the pairs of tokens over the banks.
  __device__ BatchSums(const Parameters& parameters, uint8_t* memory)
      : live_(firstToken() < parameters.rows),
        own_(reinterpret_cast<Four*>(memory + parameters.layout.sums) + lane() % 4 * kPairStride +
             (lane() / 4 ^ firstToken())) {}

  __device__ void load(int tile, int warp, Four& sums) const {
    if (live_) sums = of(tile, warp);
  }
  __device__ void store(int tile, int warp, const Four& sums) const {
    if (live_) of(tile, warp) = sums;
  }

  __device__ void addUp(int tile, float (&totals)[4]) const {
    if (!live_) return;
#pragma unroll
    for (int warp = 0; warp < kMultiplierWarps; warp++) {
      const Four part = of(tile, warp);
      for (int i = 0; i < 4; i++) totals[i] += part[i];
    }
  }

 private:
  __device__ Four& of(int tile, int warp) const { return own_[(tile * kMultiplierWarps + warp) * kRowGroup]; }

  const bool live_;
  Four* const own_;
};

// `unboost` undoes what the multipliers' operands were scaled by.
__device__ inline void finishBatches(const Parameters& parameters, int warp, Control& control, uint8_t* memory,
                                     float unboost) {
  const LinearOp& op = parameters.op;
  const BatchSums sums(parameters, memory);
  const int tiles = tileCount(parameters), token = BatchSums::firstToken();
  if (tiles == 0) return awaitEarlierKernels();  // the block still holds its place
  float scales[2] = {unboost, unboost};
#pragma unroll 1
  for (int batch = 0; batch < tiles; batch += kBatchTiles) {
    const Epilogue epilogue(op, rowTileOf(batch + warp) * kTileRows + lane() / 4);
    const int liveTokens = batch + warp < tiles ? parameters.rows - token : 0;
    const int offset = token * op.output.stride + epilogue.column(op);
    awaitEarlierKernels();
    control.begun = true;
    Run<bf16, 2> residuals[2];
#pragma unroll
    for (int i = 0; i < 2; i++) residuals[i] = epilogue.loadResidual(op, min(token + i, parameters.rows - 1));
    if (batch == 0 && op.norm.kind == Norm::rms) {
      syncThreads(kMeasured, kMultipliers + kFinishers);
      const float factor = unboost * rsqrtf(meanOf(parameters, control.squares) + op.norm.epsilon);
      for (int i = 0; i < 2; i++) scales[i] = __shfl_sync(kAllLanes, factor, 4 * (token + i));
    }

    syncThreads(kSumsWritten, kMultipliers + kFinishers);
    float totals[1][4] = {};
    sums.addUp(warp, totals[0]);
    if (batch + kBatchTiles < tiles) arriveAt(kSumsRead, kMultipliers + kFinishers);
    for (int i = 0; i < 4; i++) totals[0][i] *= scales[i % 2];
    epilogue.apply(op, op.gated, totals, 1);
    const auto store = [&]<typename T>(T* output) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int later = i % 2, half = i / 2;
        const float value = fmaf(op.gain, totals[0][i], residuals[later][half]) * parameters.outputFactor;
        if (later >= liveTokens || (half == 1 && op.gated)) continue;
        output[offset + later * op.output.stride + half * kRowGroup] = T(value);
      }
    };
    op.output.dtype == DType::bf16  ? store(op.output.row<bf16>(0))
    : op.output.dtype == DType::f32 ? store(op.output.row<float>(0))
                                    : store(op.output.row<f8>(0));
  }
}

}  // namespace octavo::cuda::streamed
