// Normalising and rotating one head, and the cache's layout.
#pragma once

#include "core/ops/attention.h"
#include "cuda/reduce.cuh"

namespace octavo::cuda {

// The cache is [block][KV head][key or value][token in block][dimension]. This is a token's key, in rows of one
// head; its value is blockSize rows further on.
__device__ inline uint32_t keyRowOf(const AttentionOp& op, int block, int kvHead, int position) {
  return (static_cast<uint32_t>(block) * op.kvHeads + kvHead) * 2 * op.blockSize + (position & (op.blockSize - 1));
}

// A row to be read as zeros: an unwritten value may be NaN, which a weight of zero would not hide.
constexpr uint32_t kAbsentRow = ~0u;

__device__ inline int blockIndexOf(const AttentionOp& op, int position) {
  return position >> (__ffs(op.blockSize) - 1);
}

// What all the heads of one token need. None of it comes from the previous kernel.
template <int kHeadSize>
struct alignas(16) HeadTables {
  float cosines[kHeadSize / 2], sines[kHeadSize / 2], queryWeights[kHeadSize], keyWeights[kHeadSize];

  // The block must synchronise before it reads them.
  __device__ void fill(const AttentionOp& op, int position) {
    for (int i = threadIdx.x; i < kHeadSize; i += blockDim.x) {
      queryWeights[i] = op.queryNorm.weight ? op.queryNorm.weight.row<float>(0)[i] : 1;
      keyWeights[i] = op.keyNorm.weight ? op.keyNorm.weight.row<float>(0)[i] : 1;
      if (i >= kHeadSize / 2) continue;
      float sine = 0, cosine = 1;
      if (op.rope.frequencies) {
        // Reduced to one turn in double precision, which keeps sincosf off its slow path.
        const double turns = __fmul_rn(position, op.rope.frequencies.row<float>(0)[i]) * 0.15915494309189535;
        sincospif(2 * static_cast<float>(turns - rint(turns)), &sine, &cosine);
      }
      cosines[i] = cosine * op.rope.gain, sines[i] = sine * op.rope.gain;
    }
  }
};

enum class HeadKind { query, key, value };

// Eight lanes share a head. Each has a run of its first half and the matching run of its second.
template <int kHeadSize>
struct HeadShare {
  static constexpr int kLanes = 8;
  static constexpr int kCount = kHeadSize / 2 / kLanes;
  static constexpr int kRun = kCount % 8 == 0 ? 8 : kCount % 4 == 0 ? 4 : 2;
  static constexpr int kRuns = 2 * kCount / kRun;

  Run<float, kRun> runs[kRuns];

  __device__ static int dimensionOf(int run) {
    return run / (kRuns / 2) * (kHeadSize / 2) + threadIdx.x % kLanes * kCount + run % (kRuns / 2) * kRun;
  }

  __device__ void load(const bf16* head) {
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      const auto stored = loadRun<kRun>(head + dimensionOf(run));
      for (int i = 0; i < kRun; i++) runs[run][i] = stored[i];
    }
  }

  // Keys and values come out as the cache holds them. The whole warp must call.
  __device__ void transform(const AttentionOp& op, HeadKind kind, const HeadTables<kHeadSize>& tables) {
    const bool query = kind == HeadKind::query;
    float factor = query ? 1 : __frcp_rn(kind == HeadKind::key ? op.keyScale : op.valueScale);
    if (op.queryNorm.weight || op.keyNorm.weight) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 2 * kCount; i++) squares += runs[i / kRun][i % kRun] * runs[i / kRun][i % kRun];
      squares = reduceLanes<kLanes>(squares, Sum{});
      const Norm& norm = query ? op.queryNorm : op.keyNorm;
      if (kind != HeadKind::value && norm.weight) factor *= rsqrtf(squares / kHeadSize + norm.epsilon);
    }
    const float* weights = query ? tables.queryWeights : tables.keyWeights;
#pragma unroll
    for (int run = 0; run < kRuns / 2; run++) {
      const int first = dimensionOf(run);
      const auto cosines = loadRun<kRun>(tables.cosines + first), sines = loadRun<kRun>(tables.sines + first);
      const auto lowWeights = loadRun<kRun>(weights + first),
                 highWeights = loadRun<kRun>(weights + first + kHeadSize / 2);
#pragma unroll
      for (int i = 0; i < kRun; i++) {
        float &low = runs[run][i], &high = runs[run + kRuns / 2][i];
        low *= factor, high *= factor;
        if (kind == HeadKind::value) continue;
        const float x = low * lowWeights[i], y = high * highWeights[i];
        low = x * cosines[i] - y * sines[i], high = y * cosines[i] + x * sines[i];
      }
    }
  }

  template <typename T>
  __device__ void store(T* head) const {
#pragma unroll
    for (int run = 0; run < kRuns; run++) storeRun(head + dimensionOf(run), runs[run]);
  }
};

}  // namespace octavo::cuda
