// One warp's attention over tiles of keys, on mma.sync.
#pragma once

#include "cuda/attention/heads.cuh"
#include "cuda/attention/softmax.cuh"

namespace octavo::cuda {

// Keys and values in shared memory: a head a row, in its own order, padded by a chunk against bank conflicts.
template <int kHeadSize, typename Cached>
struct HeadRows {
  using Row = CacheRow<kHeadSize, Cached>;
  static constexpr bool kWidened = sizeof(Cached) == 1;
  static constexpr int kQueryPitch = QueryRows<kHeadSize, Cached>::kPitch;
  static constexpr int kRowBytes = Row::kBytes;
  static constexpr int kPitch = kRowBytes + kChunkBytes;

  // The warp copies kRows (at most 32) rows, from a position that 8 divides. Lane l passes the cache row of row l.
  template <int kRows>
  __device__ static void copyRows(uint32_t target, const uint8_t* cache, uint32_t laneRow) {
    static_assert(kRows * Row::kChunks % kWarp == 0);
#pragma unroll
    for (int first = 0; first < kRows * Row::kChunks; first += kWarp) {
      const int index = first + threadIdx.x % kWarp, row = index / Row::kChunks,
                byte = index % Row::kChunks * kChunkBytes;
      const size_t cacheRow = __shfl_sync(kAllLanes, laneRow, row);
      copyOrZero(target + row * kPitch + byte, cache + cacheRow * kRowBytes + Row::place(row, byte));
    }
  }
};

// kTiles tiles of 16 query rows against kKeys keys at a time.
template <int kHeadSize, typename Cached, int kTiles, int kKeys>
class FlashWarp {
  using Rows = HeadRows<kHeadSize, Cached>;
  using Math = Operands<Cached>;
  static constexpr bool kWidened = Rows::kWidened;

 public:
  Softmax<kHeadSize, kKeys, Cached> tiles[kTiles];

  __device__ void score(uint32_t queries, uint32_t keys) {
    const int lane = threadIdx.x % kWarp;
    queries += lane % 16 * Rows::kQueryPitch + lane / 16 * 16;
    keys += (lane % 8 + lane / 16 * 8) * Rows::kPitch + lane / 8 % 2 * 16;
#pragma unroll
    for (int i = 0; i < kTiles * kKeys / 2; i++) tiles[i / (kKeys / 2)].scores[i % (kKeys / 2) / 4][i % 4] = 0;
    constexpr int kSteps = kWidened ? 2 : 1;  // of 16 dimensions, in 32 bytes of a key
#pragma unroll
    for (int byte = 0; byte < Rows::kRowBytes; byte += 32) {
      uint32_t a[kTiles][kSteps][4];
#pragma unroll
      for (int i = 0; i < kTiles * kSteps; i++) {
        loadMatrices(a[i / kSteps][i % kSteps],
                     queries + i / kSteps * kQueryTileRows * Rows::kQueryPitch + byte * kSteps + i % kSteps * 32);
      }
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t b[4];
        loadMatrices(b, keys + key * Rows::kPitch + byte);
#pragma unroll
        for (int i = 0; i < 2 * kSteps; i++) {
          uint32_t b0 = b[2 * i % 4], b1 = b[(2 * i + 1) % 4];
          if constexpr (kWidened) Math::template widen<1>(b[i], b0, b1);
          for (int tile = 0; tile < kTiles; tile++) {
            Math::multiplyAdd(tiles[tile].scores[key / 8 + i / kSteps], a[tile][i % kSteps], b0, b1);
          }
        }
      }
    }
  }

  __device__ void accumulate(const AttentionOp& op, uint32_t values) {
#pragma unroll
    for (int tile = 0; tile < kTiles; tile++) tiles[tile].rescale(tiles[tile].exponentiate(op.scale * op.keyScale));
    const int lane = threadIdx.x % kWarp;
    values += lane % 16 * Rows::kPitch + lane / 16 * 16;
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t a[kTiles][4];
      for (int tile = 0; tile < kTiles; tile++) tiles[tile].weights(key, a[tile]);
#pragma unroll
      for (int byte = 0; byte < Rows::kRowBytes; byte += 32) {
        uint32_t b[4];
        loadMatricesTransposed(b, values + key * Rows::kPitch + byte);
        const auto multiply = [&](int run, uint32_t b0, uint32_t b1) {
          for (int tile = 0; tile < kTiles; tile++) Math::multiplyAdd(tiles[tile].sums[run], a[tile], b0, b1);
        };
#pragma unroll
        for (int i = 0; i < 2; i++) {
          if constexpr (kWidened) {
            uint32_t even[2], odd[2];
            for (int j = 0; j < 2; j++) Math::template widen<2>(b[2 * i + j], even[j], odd[j]);
            multiply(byte / 8 + 2 * i, even[0], even[1]), multiply(byte / 8 + 2 * i + 1, odd[0], odd[1]);
          } else {
            multiply(byte / 16 + i, b[2 * i], b[2 * i + 1]);
          }
        }
      }
    }
  }
};

}  // namespace octavo::cuda
