// Attention to tiles in shared memory, on Hopper's wgmma. Two warpgroups take 64 query rows each, and take turns on
// the tensor cores, so that one's softmax hides behind the other's products. A kernel adds whatever fills the tiles.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/matrix_layout.cuh"
#include "cuda/wgmma.cuh"

namespace octavo::cuda::warpgroup_flash {

constexpr int kConsumers = 2 * kWarpgroup;
constexpr int kRows = 2 * kWarpgroupRows;  // of queries
constexpr int kSlabColumns = kTileRowBytes / sizeof(bf16);

// kHeads heads, as slabs of kSlabColumns dimensions.
template <int kHeadSize, int kHeads>
struct HeadTile {
  static constexpr int kSlabBytes = kHeads * kTileRowBytes;
  uint8_t bytes[kHeadSize / kSlabColumns * kSlabBytes];

  __device__ uint8_t* at(int row, int dimension) {
    return bytes + dimension / kSlabColumns * kSlabBytes + offsetInTile(row, dimension % kSlabColumns * sizeof(bf16));
  }
  __device__ Operand operand(int firstRow, int dimension) {
    return Operand(sharedAddress(bytes) + firstRow * kTileRowBytes) +
           (dimension / kSlabColumns * kSlabBytes + dimension % kSlabColumns * sizeof(bf16));
  }
};

struct Handover {
  Barrier full, empty;

  __device__ void acquire(int parity) {
    full.wait(parity);
    exposeToAsyncUnits();
  }
  __device__ void release() {
    if (threadIdx.x % kWarp == 0) empty.arrive();
  }
};

template <int kKeySize, int kValueSize, int kKeys, int kStages>
struct Tiles {
  HeadTile<kKeySize, kRows> queries;
  HeadTile<kKeySize, kKeys> keys[kStages];
  HeadTile<kValueSize, kKeys> values[kStages];
  Handover query, key[kStages], value[kStages];

  // The whole block must call.
  __device__ void initialize(int producers) {
    if (threadIdx.x < 1 + 2 * kStages) {
      Handover& handover = (&query)[threadIdx.x];
      handover.full.initialize(producers);
      handover.empty.initialize(kConsumers / kWarp);
    }
    __syncthreads();
  }
};

// Each turn starts the scores of some keys together with the sums over the keys before them.
// forEachBlock(attend) calls attend(block) for blocks of queries that have QueryBlock's firstKey, lastKey, mask and
// write.
template <int kKeySize, int kValueSize, int kKeys, int kStages>
__device__ void consume(Tiles<kKeySize, kValueSize, kKeys, kStages>& shared, float scale, auto forEachBlock) {
  const int group = uniform(threadIdx.x / kWarpgroup), warpRow = threadIdx.x / kWarp * kQueryTileRows;
  const Turns turns(group);
  RingCursor keyCursor, valueCursor, queryCursor;
  forEachBlock([&](const auto& block) {
    Softmax<kValueSize, kKeys, false> softmax;
    auto& scores = softmax.scores;
    auto& sums = softmax.sums;
    uint32_t weights[kKeys / 16][4];

    const auto startScores = [&] {
      shared.key[keyCursor.stage].acquire(keyCursor.parity);
      turns.take();
      beginProducts();
#pragma unroll
      for (int dimension = 0; dimension < kKeySize; dimension += 16) {
        multiplyAsync<bf16>(scores, shared.queries.operand(group * kWarpgroupRows, dimension),
                            shared.keys[keyCursor.stage].operand(0, dimension), dimension > 0);
      }
      commitProducts();
    };
    const auto endScores = [&](int key) {
      pin(scores);
      shared.key[keyCursor.stage].release();
      keyCursor.advance(kStages);
      if (key + kKeys > block.lastKey()) shared.query.release();
      block.mask(softmax, warpRow, key);
      return softmax.exponentiate(scale);
    };
    const auto packWeights = [&] {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) softmax.weights(key, weights[key / 16]);
    };
    const auto startSums = [&] {
      shared.value[valueCursor.stage].acquire(valueCursor.parity);
      constexpr int kSlabBytes = kKeys * kTileRowBytes, kColumns = kValueSize < 128 ? kValueSize : 128;
      const Operand values(sharedAddress(&shared.values[valueCursor.stage]), kSlabBytes);
      beginProducts();
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
        for (int column = 0; column < kValueSize; column += kColumns) {
          multiplyAddAsync(reinterpret_cast<float (&)[kColumns / 8][4]>(sums[column / 8]), weights[key / 16],
                           values + (column / kSlabColumns * kSlabBytes + key * kTileRowBytes));
        }
      }
      commitProducts();
    };
    const auto endSums = [&] {
      // Passes at once. The assembler keeps the softmax ahead of a loop, but would move it behind the wait.
      shared.value[valueCursor.stage].full.wait(valueCursor.parity);
      awaitProducts<0>();
      pin(sums);
      shared.value[valueCursor.stage].release();
      valueCursor.advance(kStages);
    };

    shared.query.acquire(queryCursor.parity);
    queryCursor.advance(1);
    startScores();
    turns.pass();
    awaitProducts<0>();
    endScores(block.firstKey());
    packWeights();
    pin(sums);
    for (int key = block.firstKey() + kKeys; key <= block.lastKey(); key += kKeys) {
      startScores();
      startSums();
      turns.pass();
      awaitProducts<1>();
      const float2 decay = endScores(key);
      pin(scores);
      endSums();
      softmax.rescale(decay);
      packWeights();
      pin(sums);
    }
    startSums();
    endSums();
    block.write(softmax, warpRow);
  });
}

}  // namespace octavo::cuda::warpgroup_flash
