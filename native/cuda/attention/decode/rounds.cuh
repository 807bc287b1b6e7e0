// The streaming softmax of a block's queries, a round of keys at a time.
//
// Keys and values are the wide operand, so few queries waste little. The warps share a batch's keys to score them,
// and its dimensions to sum the values. So a block keeps one running mean, and more queries cost few registers.
#pragma once

#include "cuda/attention/decode/key_ring.cuh"
#include "cuda/attention/decode/mean.cuh"

namespace octavo::cuda::decode {

template <typename S, int kTiles>
class Rounds {
  using Row = S::Row;
  using Math = S::Math;

 public:
  __device__ Rounds(const AttentionOp& op, const Task& task, uint8_t* memory, const Layout<S>& layout, KeyRing<S>& ring,
                    Mean<S>* means)
      : op_(op), task_(task), memory_(memory), layout_(layout), ring_(ring), means_(means) {}

  __device__ void run(int firstKey, int endKey) {
    const int firstCommon = op_.firstKeySeenFrom(task_.lastKey()),
              endCommon = min(min(task_.cachedKeys, task_.position), endKey);
#pragma unroll 1
    for (int key = firstKey; key < endKey; key += kRoundKeys) {
      if (key >= firstCommon && key + kRoundKeys <= endCommon) {
        round<false>(key, 2);
      } else {
        round<true>(key, key + kBatchKeys < endKey ? 2 : 1);
      }
    }
  }

 private:
  // Only at an edge are there keys that the cache lacks, or that a query must not see. One warp to a scheduler
  // hides no latency, so the other rounds gain much from being straight code.
  template <bool kEdge>
  __device__ void round(int key, int batches) {
    constexpr int kUnrolled = kEdge ? 1 : 2;
    forEachScore([&](int tile, int age, int i) { scores_[tile][age][i] = -INFINITY; });
    ring_.template take<kUnrolled>(batches,
                                   [&](uint32_t keys, int batch) { score<kEdge>(keys, key + batch * kBatchKeys); });
    publishLargest();
    syncAttenders();
    publishWeights(batches);
    syncAttenders();
    ring_.template take<kUnrolled>(
        batches, [&](uint32_t values, int batch) { addValues<kEdge>(values, key + batch * kBatchKeys, batch); });
  }

  __device__ unsigned lane() const { return ring_.thread % kWarp; }
  __device__ unsigned warp() const { return ring_.thread / kWarp; }
  __device__ int queryOf(int tile, int column) const { return decode::queryOf(ring_.thread, tile, column); }
  __device__ Control& control() const { return *reinterpret_cast<Control*>(memory_); }

  __device__ static void forEachScore(auto visit) {
#pragma unroll
    for (int i = 0; i < kTiles * 8; i++) visit(i / 8, i / 4 % 2, i % 4);
  }

  // The first chunks of every (kBatchKeys / kCount)th key or value of a batch, from `first` on. Those past the task's
  // last repeat it: a weight of zero would not hide a stray NaN.
  template <bool kEdge, int kCount>
  __device__ void findRows(uint32_t (&rows)[kCount], uint32_t batch, int batchKey, int first, int half) const {
    constexpr int kStep = kBatchKeys / kCount;
#pragma unroll
    for (int i = 0; i < kCount; i++) rows[i] = batch + (first + i * kStep) * Row::kBytes + Row::place(first, 0);
    if (kEdge && batchKey + kBatchKeys > task_.cachedKeys) {
#pragma unroll
      for (int i = 0; i < kCount; i++) {
        const int key = min(batchKey + first + i * kStep, task_.lastKey()), newRow = key - task_.cachedKeys;
        rows[i] = newRow < 0 ? batch + (key - batchKey) * Row::kBytes
                             : sharedAddress(memory_) + layout_.newRows + (2 * newRow + half) * Row::kBytes;
        rows[i] += Row::place(key, 0);
      }
    }
  }

  __device__ static uint32_t chunkAddress(uint32_t row, unsigned chunk) {
    return (row ^ chunk % Row::kPermutedChunks * kChunkBytes) +
           chunk / Row::kPermutedChunks * Row::kPermutedChunks * kChunkBytes;
  }

  // The latest batch's scores are scores_[tile][0], and the earlier one's move up.
  template <bool kEdge>
  __device__ void score(uint32_t keys, int batchKey) {
    const uint32_t queries =
        sharedAddress(memory_) + layout_.queries + lane() % 8 * S::Queries::kPitch + lane() / 8 * kChunkBytes;
    uint32_t row[1];
    findRows<kEdge>(row, keys, batchKey, 16 * warp() + lane() % 16, 0);
#pragma unroll
    for (int i = 0; i < 4 * kTiles; i++)
      scores_[i / 4][1][i % 4] = scores_[i / 4][0][i % 4], scores_[i / 4][0][i % 4] = 0;
#pragma unroll
    for (int dimension = 0; dimension < S::kHeadSize; dimension += 32) {
      uint32_t a[2][4];
      loadKeys(a, row[0] ^ lane() / 16 * kChunkBytes, dimension);
#pragma unroll
      for (int tile = 0; tile < kTiles; tile++) {
        uint32_t b[4];
        loadMatrices(b, queries + tile * kTileQueries * S::Queries::kPitch + dimension * sizeof(bf16));
        for (int step = 0; step < 2; step++) Math::multiplyAdd(scores_[tile][0], a[step], b[2 * step], b[2 * step + 1]);
      }
    }
    if (kEdge) mask(batchKey);
  }

  // 32 dimensions of 16 keys.
  __device__ static void loadKeys(uint32_t (&a)[2][4], uint32_t row, int dimension) {
    if constexpr (S::kWidened) {
      uint32_t codes[4];
      loadMatrices(codes, chunkAddress(row, dimension / 16));
#pragma unroll
      for (int i = 0; i < 4; i++) Math::template widen<1>(codes[i], a[i / 2][i % 2], a[i / 2][i % 2 + 2]);
    } else {
      loadMatrices(a[0], chunkAddress(row, dimension / 8));
      loadMatrices(a[1], chunkAddress(row, dimension / 8 + 2));
    }
  }

  __device__ void mask(int batchKey) {
    const unsigned window = op_.window > 0 ? op_.window : INT32_MAX;
    const int firstDistance = task_.position - batchKey - 16 * warp() - lane() / 4;
#pragma unroll
    for (int i = 0; i < 4 * kTiles; i++) {
      const unsigned distance = firstDistance + task_.rowOf(queryOf(i / 4, i % 2)) - 8 * (i % 4 / 2);
      if (distance >= window) scores_[i / 4][0][i % 4] = -INFINITY;
    }
  }

  // Each half of the warp takes one of a lane's two queries.
  __device__ void publishLargest() const {
    const int column = lane() / 16;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile++) {
      const auto &first = scores_[tile][0], &second = scores_[tile][1];
      const float even = fmaxf(fmaxf(first[0], first[2]), fmaxf(second[0], second[2])),
                  odd = fmaxf(fmaxf(first[1], first[3]), fmaxf(second[1], second[3]));
      float largest = fmaxf(column ? odd : even, __shfl_xor_sync(kAllLanes, column ? even : odd, 16));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 8));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 4));
      if (lane() % 16 < 4) control().largest[queryOf(tile, column)][warp()] = largest;
    }
  }

  __device__ void publishWeights(int batches) const {
    const float factor = op_.scale * op_.keyScale * (kLog2E * Math::kShrink);
#pragma unroll
    for (int i = 0; i < 2 * kTiles; i++) {
      const auto warps = loadRun<kWarps>(control().largest[queryOf(i / 2, i % 2)]);
      means_[i / 2].raise(i % 2, __fmul_rn(fmaxf(fmaxf(warps[0], warps[1]), fmaxf(warps[2], warps[3])), factor));
    }
    auto* weights = reinterpret_cast<uint32_t*>(memory_ + layout_.weights) + 2 * kWarp * warp() + lane();
    forEachScore([&](int tile, int age, int i) {
      if (i % 2) return;
      const auto weightOf = [&](int column) {
        const float offset = __fsub_rn(Math::kWeightExponent, means_[tile].largest[column]);
        return fastExp2(fmaf(scores_[tile][age][i + column], factor, offset));
      };
      const int batch = (batches - 1) ^ age;
      weights[(tile * kRoundKeys + batch * kBatchKeys + 8 * (i / 2)) * 4] = Math::pack(weightOf(0), weightOf(1));
    });
  }

  // The weights' totals are their products with ones.
  template <bool kEdge>
  __device__ void addValues(uint32_t values, int batchKey, int batch) const {
    constexpr int kLoadKeys = S::kWidened ? 32 : 16, kRunChunks = S::kWidened ? 1 : 2;
    constexpr uint32_t kOnes = S::kWidened ? 0x3c003c00 : 0x3f803f80;
    const unsigned firstRun = min(warp() * S::kRuns, S::kHeadSize / 16 - S::kRuns);
    const unsigned firstChunk = firstRun * kRunChunks + (S::kWidened ? 0 : lane() / 8 % 2);
    const uint32_t weights = sharedAddress(memory_) + layout_.weights + (batch * kBatchKeys + lane()) * kChunkBytes;
    uint32_t rows[kBatchKeys / kLoadKeys];
    findRows<kEdge>(rows, values, batchKey, S::kWidened ? lane() : lane() % 8 + lane() / 16 * 8, 1);
    float totals[kTiles][4] = {};
#pragma unroll
    for (int key = 0; key < kBatchKeys; key += kWarp) {
      uint32_t b[kTiles][4];
#pragma unroll
      for (int tile = 0; tile < kTiles; tile++) {
        loadMatricesTransposed(b[tile], weights + (tile * kRoundKeys + key) * kChunkBytes);
      }
      const auto multiply = [&](const uint32_t (&a)[2][4], auto sumsOf) {
#pragma unroll
        for (int i = 0; i < 2 * kTiles; i++) {
          const int tile = i % kTiles, step = i / kTiles;
          Math::multiplyAdd(sumsOf(tile), a[step], b[tile][2 * step], b[tile][2 * step + 1]);
        }
      };
#pragma unroll
      for (int run = 0; run < S::kRuns; run++) {
        uint32_t a[2][4];
        loadValues(a, rows + key / kLoadKeys, firstChunk, run * kRunChunks);
        multiply(a, [&](int tile) -> auto& { return means_[tile].sums[run]; });
      }
      multiply({{kOnes, kOnes, kOnes, kOnes}, {kOnes, kOnes, kOnes, kOnes}},
               [&](int tile) -> auto& { return totals[tile]; });
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles; i++) means_[i / 2].totals[i % 2] += totals[i / 2][i % 2];
  }

  // 16 dimensions of 32 values. A warp's chunks are an aligned run.
  __device__ static void loadValues(uint32_t (&a)[2][4], const uint32_t* rows, unsigned firstChunk, int chunk) {
    const auto addressIn = [&](uint32_t row) { return chunkAddress(row, firstChunk) ^ chunk * kChunkBytes; };
    if constexpr (S::kWidened) {
      uint32_t codes[4];
      loadMatricesTransposed(codes, addressIn(rows[0]));
      // Transposing pairs of f8 gives even and odd dimensions in alternate bytes.
#pragma unroll
      for (int i = 0; i < 4; i++) Math::template widen<2>(codes[i], a[i / 2][i % 2 * 2], a[i / 2][i % 2 * 2 + 1]);
    } else {
      loadMatricesTransposed(a[0], addressIn(rows[0]));
      loadMatricesTransposed(a[1], addressIn(rows[1]));
    }
  }

  const AttentionOp& op_;
  const Task& task_;
  uint8_t* const memory_;
  const Layout<S>& layout_;
  KeyRing<S>& ring_;
  Mean<S>* const means_;
  float scores_[kTiles][2][4];
};

}  // namespace octavo::cuda::decode
