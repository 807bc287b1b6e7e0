// Attention to tiles in shared memory, on Hopper's wgmma. Two warpgroups take 64 queries each, and take turns on
// the tensor cores, so that one's softmax hides behind the other's products. A kernel adds whatever fills the tiles.
#pragma once

#include "cuda/attention/row_writer.cuh"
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

  __device__ static unsigned offsetOf(unsigned row, unsigned dimension) {
    return dimension / kSlabColumns * kSlabBytes + offsetInTile(row, dimension % kSlabColumns * sizeof(bf16));
  }
  __device__ uint8_t* at(unsigned row, unsigned dimension) { return bytes + offsetOf(row, dimension); }
  __device__ Operand operand(int firstRow, int dimension) {
    return Operand(sharedAddress(bytes) + firstRow * kTileRowBytes) +
           (dimension / kSlabColumns * kSlabBytes + dimension % kSlabColumns * sizeof(bf16));
  }
};

struct Handover {
  Barrier full, empty;

  __device__ void release() {
    if (threadIdx.x % kWarp == 0) empty.arrive();
  }
};

// Work is as QueryBlock: it has firstKey, endKey, empty, hidesSome, mask and write. An empty one ends the kernel.
template <typename Work, int kKeySize, int kValueSize, int kKeys, int kStages, int kQueryStages>
struct Tiles {
  HeadTile<kKeySize, kRows> queries[kQueryStages];
  HeadTile<kKeySize, kKeys> keys[kStages];
  HeadTile<kValueSize, kKeys> values[kStages];
  RowWriter writers[kConsumers / kWarp];
  Handover query[kQueryStages], key[kStages], value[kStages];
  // Each comes with its queries, and is needed until the next work's have been scored.
  Work works[4];

  __device__ Work& work(unsigned index) { return works[index % 4]; }
  __device__ Handover& queryHandover(unsigned index) { return query[index % kQueryStages]; }
  __device__ static int queryParity(unsigned index) { return index / kQueryStages % 2; }

  // The whole block must call.
  __device__ void initialize(int queryProducers, int keyProducers) {
    if (threadIdx.x < kQueryStages + 2 * kStages) {
      Handover& handover = query[threadIdx.x];
      handover.full.initialize(threadIdx.x < kQueryStages ? queryProducers : keyProducers);
      handover.empty.initialize(kConsumers / kWarp);
    }
    __syncthreads();
  }
};

// The products of wgmma.cuh, in f16.
// clang-format off
#define DEFINE_HALF_PRODUCTS(columns, N, operands, keep, registerOperands) \
  __device__ inline void multiplyHalves(float (&sums)[N / 4][4], Operand a, Operand b, bool accumulate) { \
    PRODUCT("m64n" #columns "k16.f32.f16.f16", N, operands, keep, "1, 1, 0, 0"); \
  } \
  __device__ inline void multiplyAddHalves(float (&sums)[N / 4][4], const uint32_t (&a)[4], Operand b) { \
    HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" NAMES_##N "}, " registerOperands \
               ", 1, 1, 1, 1;" : SUMS_##N(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor())); \
  }
DEFINE_HALF_PRODUCTS(64, 32, "%32, %33", "%34", "{%32,%33,%34,%35}, %36")
DEFINE_HALF_PRODUCTS(128, 64, "%64, %65", "%66", "{%64,%65,%66,%67}, %68")
// clang-format on

// Each turn starts the scores of some keys together with the sums over the keys before them, even if those were the
// last of other queries. The tiles hold what Operands<Cached> makes. `context` is for the work's calls.
template <typename Cached, typename Work, int kKeySize, int kValueSize, int kKeys, int kStages, int kQueryStages>
__device__ void consume(Tiles<Work, kKeySize, kValueSize, kKeys, kStages, kQueryStages>& shared, const auto& context,
                        float scale) {
  constexpr bool kHalves = sizeof(Cached) == 1;
  constexpr float kSlack = 1.9f;  // spares most rescaling, and keeps weights within f16
  const int group = uniform(threadIdx.x / kWarpgroup), warp = uniform(threadIdx.x / kWarp);
  const Turns turns(group);
  RingCursor keyCursor, valueCursor;
  Softmax<kValueSize, kKeys, Cached, false> softmax;
  auto& scores = softmax.scores;
  auto& sums = softmax.sums;
  uint32_t weights[kKeys / 16][4];
  unsigned index = 0;  // of the work whose keys are scored
  int key, endKey;

  const auto takeWork = [&] {
    shared.queryHandover(index).full.wait(shared.queryParity(index));
    key = uniform(shared.work(index).firstKey), endKey = uniform(shared.work(index).endKey);
    return key < endKey;
  };
  const auto startScores = [&] {
    shared.key[keyCursor.stage].full.wait(keyCursor.parity);
    turns.take();
    beginProducts();
#pragma unroll
    for (int dimension = 0; dimension < kKeySize; dimension += 16) {
      const Operand a = shared.queries[index % kQueryStages].operand(group * kWarpgroupRows, dimension);
      const Operand b = shared.keys[keyCursor.stage].operand(0, dimension);
      kHalves ? multiplyHalves(scores, a, b, dimension > 0) : multiplyAsync<bf16>(scores, a, b, dimension > 0);
    }
    commitProducts();
  };
  const auto endScores = [&]<int kLaterProducts>() {
    turns.pass();
    const bool masks = shared.work(index).hidesSome(key, kKeys);
    awaitProducts<kLaterProducts>();
    pin(scores);
    shared.key[keyCursor.stage].release();
    keyCursor.advance(kStages);
    if (key + kKeys >= endKey) shared.queryHandover(index).release();
    if (masks) shared.work(index).mask(context, softmax, warp * kQueryTileRows, key);
    key += kKeys;
    const float2 decay = softmax.exponentiate(scale, kSlack);
    pin(scores);
    return decay;
  };
  const auto packWeights = [&] {
#pragma unroll
    for (int first = 0; first < kKeys; first += 16) softmax.weights(first, weights[first / 16]);
  };
  const auto startSums = [&] {
    shared.value[valueCursor.stage].full.wait(valueCursor.parity);
    constexpr int kSlabBytes = kKeys * kTileRowBytes, kColumns = kValueSize < 128 ? kValueSize : 128;
    const Operand values(sharedAddress(&shared.values[valueCursor.stage]), kSlabBytes);
    beginProducts();
#pragma unroll
    for (int first = 0; first < kKeys; first += 16) {
#pragma unroll
      for (int column = 0; column < kValueSize; column += kColumns) {
        auto& part = reinterpret_cast<float (&)[kColumns / 8][4]>(sums[column / 8]);
        const Operand b = values + (column / kSlabColumns * kSlabBytes + first * kTileRowBytes);
        kHalves ? multiplyAddHalves(part, weights[first / 16], b) : multiplyAddAsync(part, weights[first / 16], b);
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

  if (!takeWork()) return;
  startScores();
  endScores.template operator()<0>();
  packWeights();
  for (;;) {
    pin(sums);
    while (key < endKey) {
      startScores();
      startSums();
      const float2 decay = endScores.template operator()<1>();
      endSums();
      if (__any_sync(kAllLanes, decay.x != 1 || decay.y != 1)) softmax.rescale(decay);
      packWeights();
      pin(sums);
    }
    const Work& done = shared.work(index++);
    const bool more = takeWork();
    RowTotals totals;
    if (more) {
      startScores();
      startSums();
      totals = softmax.takeTotals();
      endScores.template operator()<1>();
      endSums();
      packWeights();
    } else {
      startSums();
      totals = softmax.takeTotals();
      endSums();
    }
    done.write(context, softmax, totals, warp * kQueryTileRows, shared.writers[warp]);
    if (!more) return;
#pragma unroll
    for (int i = 0; i < kValueSize / 2; i++) sums[i / 4][i % 4] = 0;
  }
}

}  // namespace octavo::cuda::warpgroup_flash
