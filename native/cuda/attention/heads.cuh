// Normalising, rotating and gating one head.
#pragma once

#include "cuda/attention/cache.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda {

// Neither table needs anything of the previous kernel.
template <int kHeadSize>
struct alignas(16) NormWeights {
  float query[kHeadSize], key[kHeadSize];

  __device__ void fill(const AttentionOp& op, int threads) {
    for (int i = threadIdx.x; i < kHeadSize; i += threads) {
      query[i] = op.queryNorm.weight ? op.queryNorm.weight.row<float>(0)[i] : 1;
      key[i] = op.keyNorm.weight ? op.keyNorm.weight.row<float>(0)[i] : 1;
    }
  }
};

// Of one position. Pairs past the op's are left as they are.
template <int kHeadSize>
struct alignas(16) Rotation {
  float cosines[kHeadSize / 2], sines[kHeadSize / 2];

  __device__ void set(const AttentionOp& op, int position, int pair) {
    float sine = 0, cosine = 1;
    if (pair < op.rope.pairs()) {
      // Reduced to one turn in double precision, which keeps sincosf off its slow path.
      const double turns = __dmul_rn(__fmul_rn(position, op.rope.frequencies.row<float>(0)[pair]), 0.15915494309189535);
      sincospif(2 * static_cast<float>(turns - rint(turns)), &sine, &cosine);
      cosine *= op.rope.gain, sine *= op.rope.gain;
    }
    cosines[pair] = cosine, sines[pair] = sine;
  }
};

enum class HeadKind { query, key, value };

// Eight lanes share a head. Each has some runs of pairs: first their low dimensions, then their high ones.
// Roundings are spelt out, so that every kernel gives a head the same bits.
template <int kHeadSize>
class HeadShare {
 public:
  static constexpr int kLanes = 8;
  static constexpr int kPairs = kHeadSize / 2 / kLanes;
  static constexpr int kRun = kPairs % 8 == 0 ? 8 : kPairs % 4 == 0 ? 4 : 2;
  static constexpr int kRuns = 2 * kPairs / kRun;

  struct Stored {
    Run<uint32_t, kRun / 2> runs[kRuns];
  };

  __device__ static Stored load(const AttentionOp& op, const bf16* head) {
    return gather(op, [&](int dimension) { return head + dimension; });
  }

  __device__ static Stored gather(const AttentionOp& op, auto addressOf) {
    Stored stored;
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      stored.runs[run] = loadRun<kRun / 2>(reinterpret_cast<const uint32_t*>(addressOf(dimensionOf(op, run))));
    }
    return stored;
  }

  __device__ explicit HeadShare(const Stored& stored) {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; i += 2) {
      const float2 pair = unpackPair(stored.runs[i / kRun][i % kRun / 2]);
      runs_[i / kRun][i % kRun] = pair.x, runs_[i / kRun][i % kRun + 1] = pair.y;
    }
  }

  // Keys and values come out as the cache holds them. The whole warp must call.
  __device__ void transform(const AttentionOp& op, HeadKind kind, const NormWeights<kHeadSize>& normWeights,
                            const Rotation<kHeadSize>& rotation) {
    const bool query = kind == HeadKind::query;
    float factor = query ? 1 : fastReciprocal(kind == HeadKind::key ? op.keyScale : op.valueScale);
    if (op.queryNorm.weight || op.keyNorm.weight) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 2 * kPairs; i++)
        squares = fmaf(runs_[i / kRun][i % kRun], runs_[i / kRun][i % kRun], squares);
      squares = reduceLanes<kLanes>(squares, Sum{});
      const Norm& norm = query ? op.queryNorm : op.keyNorm;
      if (kind != HeadKind::value && norm.weight) factor *= rsqrtf(fmaf(squares, 1.f / kHeadSize, norm.epsilon));
    }
    const float* weights = query ? normWeights.query : normWeights.key;
#pragma unroll
    for (int run = 0; run < kRuns / 2; run++) {
      const auto cosines = loadRun<kRun>(rotation.cosines + pairOf(run)),
                 sines = loadRun<kRun>(rotation.sines + pairOf(run));
      const auto lowWeights = loadRun<kRun>(weights + dimensionOf(op, run)),
                 highWeights = loadRun<kRun>(weights + dimensionOf(op, run + kRuns / 2));
#pragma unroll
      for (int i = 0; i < kRun; i++) {
        float &low = runs_[run][i], &high = runs_[run + kRuns / 2][i];
        low *= factor, high *= factor;
        if (kind == HeadKind::value) continue;
        const float x = low * lowWeights[i], y = high * highWeights[i];
        low = fmaf(x, cosines[i], -(y * sines[i])), high = fmaf(y, cosines[i], x * sines[i]);
      }
    }
  }

  // Calls visit(its first dimension, run).
  __device__ void forEachRun(const AttentionOp& op, auto visit) const {
#pragma unroll
    for (int run = 0; run < kRuns; run++) visit(dimensionOf(op, run), runs_[run]);
  }

  // The same, with each run as Math's operands. They go by way of bf16, as do queries that are rotated in place.
  template <typename Math>
  __device__ void forEachQueryRun(const AttentionOp& op, auto visit) const {
    forEachRun(op, [&](int dimension, const auto& run) {
      Run<uint32_t, kRun / 2> pairs;
#pragma unroll
      for (int i = 0; i < kRun / 2; i++) pairs[i] = Math::fromBf16(packPair(run[2 * i], run[2 * i + 1]));
      visit(dimension, pairs);
    });
  }

  // Into one of `rows`, which are laid out as the cache's are.
  template <typename Cached>
  __device__ void storeCached(const AttentionOp& op, void* rows, uint32_t row, int position) const {
    using Row = CacheRow<kHeadSize, Cached>;
    uint8_t* const bytes = static_cast<uint8_t*>(rows) + size_t{row} * Row::kBytes;
    forEachRun(op, [&](int dimension, const auto& run) {
      storeRun(reinterpret_cast<Cached*>(bytes + Row::place(position, dimension * sizeof(Cached))), run);
    });
  }

 private:
  __device__ static int pairOf(int run) { return threadIdx.x % kLanes * kPairs + run % (kRuns / 2) * kRun; }

  // The dimensions that are not rotated pair up likewise, half of them with the other half.
  __device__ static int dimensionOf(const AttentionOp& op, int run) {
    const int pair = pairOf(run), rotated = op.rope.frequencies.columns;
    if (run < kRuns / 2) return pair < rotated ? pair : pair + rotated;
    return pair + (pair < rotated ? rotated : kHeadSize / 2);
  }

  Run<float, kRun> runs_[kRuns];
};

// Queries in shared memory, as operands of mma.sync: a head a row, padded by a chunk against bank conflicts.
template <int kHeadSize, typename Cached>
struct QueryRows {
  static constexpr int kPitch = kHeadSize * sizeof(bf16) + kChunkBytes;

  // A lane gets four neighbouring f8 dimensions of a key where mma expects two and, eight on, two more.
  // Queries are reordered to match.
  template <int kPairs>
  __device__ static void store(uint8_t* queries, int row, unsigned dimension, const Run<uint32_t, kPairs>& pairs) {
    if constexpr (sizeof(Cached) == 1) {
      auto* target = reinterpret_cast<uint32_t*>(queries + row * kPitch) + dimension / 16 * 8 + dimension % 16 / 4 +
                     dimension % 4 * 2;
#pragma unroll
      for (int i = 0; i < kPairs; i++) target[i / 2 + i % 2 * 4] = pairs[i];
    } else {
      *reinterpret_cast<Run<uint32_t, kPairs>*>(queries + row * kPitch + dimension * sizeof(bf16)) = pairs;
    }
  }
};

__device__ inline float gateFactor(float gate) { return fastReciprocal(1 + fastExp2(-kLog2E * gate)); }

}  // namespace octavo::cuda
