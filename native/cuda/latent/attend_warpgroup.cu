// The absorbed form for 64 queries a block, on Hopper's wgmma, where the cost is the products.
//
// A tile of keys passes through three roles. The last warpgroup loads it, and widens an f8 cache. The first turns it
// into weights. The two between add it to their halves of the means, while the next tile's softmax runs.
#include "cuda/attention/softmax.cuh"
#include "cuda/latent/schedule.cuh"
#include "cuda/wgmma.cuh"

namespace octavo::cuda::latent {
namespace {

// Three stages fit, so one loads while the others are scored and added.
constexpr int kKeys = 48, kStages = 3;
constexpr int kThreads = 4 * kWarpgroup;
constexpr int kWideners = kWarpgroup / kWarp - 1;
constexpr int kHalfDimensions = kLatentSize / 2;
constexpr int kSlabDimensions = kTileRowBytes / sizeof(bf16);

// Products this narrow would be bound by shared memory if both operands came from it. Registers hold most of a query.
constexpr int kHeldDimensions = 6 * kSlabDimensions;
constexpr int kQuerySlabBytes = kWarpgroupQueries * kTileRowBytes;

using Group = TokenGroup<bf16>;

// From the scoring warpgroup to the adding ones, for each query.
struct Handover {
  float decays[kWarpgroupQueries];
  // With a piece's last tile.
  float factors[kWarpgroupQueries];
  Mean* means[kWarpgroupQueries];
  Barrier weighed;
  Barrier turn;  // to use the tensor cores
};

template <typename Cached>
struct Shared {
  using Ring = KeyRing<kKeys, kStages, Cached>;

  uint8_t tiles[kStages][Ring::kGroups][Group::kBytes];
  uint8_t queries[(kTokenSize - kHeldDimensions) / kSlabDimensions][kQuerySlabBytes];
  uint8_t weights[kStages][kQuerySlabBytes];
  Handover handovers[kStages];
  Barrier widened[kStages];
  Ring ring;

  __device__ Barrier& full(int stage) { return sizeof(Cached) == 1 ? widened[stage] : ring.landed[stage]; }
};

// As Operand, but runs of 8 rows are a group apart.
__device__ uint64_t describe(Operand operand) {
  return operand.descriptor() + (uint64_t{(Group::kBytes - kGroupSlabBytes) / 16} << 32);
}

// clang-format off
#define NAMES_24 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
// sums[64 × 48] (+)= a[64 × 16] · b[48 × 16]ᵀ
__device__ void addScores(float (&sums)[6][4], const uint32_t (&a)[4], Operand b, bool accumulate) {
  HOPPER_ASM("{ .reg .pred keep; setp.ne.b32 keep, %29, 0; wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 {"
             NAMES_24 "}, {%24,%25,%26,%27}, %28, keep, 1, 1, 0; }"
             : SUMS_16(0), SUMS_8(16) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe(b)), "r"(int{accumulate}));
}

__device__ void addScores(float (&sums)[6][4], Operand a, Operand b) {
  HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 {" NAMES_24 "}, %24, %25, 1, 1, 1, 0, 0;"
             : SUMS_16(0), SUMS_8(16) : "l"(a.descriptor()), "l"(describe(b)));
}

// 128 columns of sums, from kColumn on, += a[64 × 16] · b[16 × 128]
template <int kColumn>
__device__ void addLatents(float (&sums)[kHalfDimensions / 8][4], Operand a, Operand b) {
  b = b + kColumn / kSlabDimensions * kGroupSlabBytes;
  HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" NAMES_64 "}, %64, %65, 1, 1, 1, 0, 1;"
             : SUMS_64(kColumn / 2) : "l"(a.descriptor()), "l"(describe(b)));
}
// clang-format on

__device__ bool hasPassed(const Barrier& barrier, int parity) {
  int passed = 0;
  HOPPER_ASM("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }" : "=r"(
                 passed) : "r"(barrier.address()),
             "r"(parity));
  return passed;
}

__device__ int queryIndex(int half) {
  return threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4 + 8 * half;
}

// A group's codes land in its second half. Slab s overwrites the codes of no later slab.
__device__ void widen(Shared<f8>& shared) {
  using Codes = TokenGroup<f8>;
  const int token = threadIdx.x % kGroupTokens, chunk = threadIdx.x % kWarp / kGroupTokens;
  for (RingCursor cursor;; cursor.advance(kStages)) {
    shared.ring.landed[cursor.stage].wait(cursor.parity);
    if (shared.ring.notes[cursor.stage].rows == 0) return shared.widened[cursor.stage].arrive();
    for (int index = threadIdx.x % kWarpgroup / kWarp; index < kKeys / kGroupTokens; index += kWideners) {
      uint8_t* const group = shared.tiles[cursor.stage][index];
      const auto codesOf = [&](int slab) {
        return *reinterpret_cast<const Pairs*>(group + Codes::kBytes + Codes::offsetOf(token, 4 * slab + chunk));
      };
      Pairs next = codesOf(0);
#pragma unroll
      for (int slab = 0; slab < kTokenSize / kSlabDimensions; slab++) {
        const Pairs codes = next;
        if (slab + 1 < kTokenSize / kSlabDimensions) next = codesOf(slab + 1);
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; half++) {
          Pairs pairs;
          for (int i = 0; i < 4; i++) pairs[i] = unshrink(half ? widenPair<2, 3>(codes[i]) : widenPair<0, 1>(codes[i]));
          *reinterpret_cast<Pairs*>(group + slab * kGroupSlabBytes + Group::offsetOf(token, 2 * chunk + half)) = pairs;
        }
      }
    }
    exposeToAsyncUnits();
    shared.widened[cursor.stage].arrive();
  }
}

__device__ void loadQueries(const Schedule& schedule, const TileNote& note, uint32_t (&held)[kHeldDimensions / 16][4],
                            uint8_t* others) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const Query<kWarpgroupQueries> query(schedule, note, queryIndex(half));
    const bf16 *absorbed = query.absorbed(schedule, note), *rotated = query.rotated(schedule, note);
#pragma unroll
    for (int dimension = 0; dimension < kTokenSize; dimension += 4 * kRun) {
      const bf16* runs = dimension < kLatentSize ? absorbed + dimension : rotated + dimension - kLatentSize;
      const Pairs pairs = loadPairs(runs + threadIdx.x % 4 * kRun);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (const int other = dimension + i * kRun - kHeldDimensions; other < 0) {
          held[dimension / 16 + i / 2][i % 2 * 2 + half] = pairs[i];
        } else {
          const int chunk = offsetInTile(queryIndex(half), other % kSlabDimensions * sizeof(bf16));
          reinterpret_cast<uint32_t*>(others + other / kSlabDimensions * kQuerySlabBytes + chunk)[threadIdx.x % 4] =
              pairs[i];
        }
      }
    }
  }
  exposeToAsyncUnits();
  syncThreads(1, kWarpgroup);
}

template <typename Cached>
__device__ void score(const Schedule& schedule, Shared<Cached>& shared) {
  for (RingCursor cursor;;) {
    shared.full(cursor.stage).wait(cursor.parity);
    if (shared.ring.notes[cursor.stage].rows == 0) return shared.handovers[cursor.stage].weighed.arrive();
    uint32_t held[kHeldDimensions / 16][4];
    loadQueries(schedule, shared.ring.notes[cursor.stage], held, shared.queries[0]);
    Softmax<8, kKeys> softmax;  // the sums are elsewhere
    Barrier* owedTurn = nullptr;
    for (bool more = true; more; cursor.advance(kStages)) {
      const TileNote& note = shared.ring.notes[cursor.stage];
      Handover& handover = shared.handovers[cursor.stage];
      const Operand keys(sharedAddress(shared.tiles[cursor.stage])), queries(sharedAddress(shared.queries));
      shared.full(cursor.stage).wait(cursor.parity);
      beginProducts();
#pragma unroll
      for (int step = 0; step < kTokenSize / 16; step++) {
        const int inSlab = step % 4 * kProductDepthBytes, other = step / 4 - kHeldDimensions / kSlabDimensions;
        const Operand b = keys + (step / 4 * kGroupSlabBytes + inSlab);
        if (other < 0) {
          addScores(softmax.scores, held[step], b, step > 0);
        } else {
          addScores(softmax.scores, queries + (other * kQuerySlabBytes + inSlab), b);
        }
      }
      commitProducts();
      if (owedTurn) owedTurn->arrive();
      awaitProducts<0>();
      pin(softmax.scores);
      more = note.tilesLeft > 0;
      if (note.lastSeen < kKeys) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          softmax.mask(half, 0, note.lastSeen + Query<kWarpgroupQueries>(schedule, note, queryIndex(half)).rowInItem);
        }
      }
      const float2 decay = softmax.exponentiate(schedule.op.scale * schedule.op.cacheScale);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int index = queryIndex(half);
        uint8_t* const row = shared.weights[cursor.stage] + threadIdx.x % 4 * sizeof(uint32_t);
#pragma unroll
        for (int run = 0; run < kKeys / kRun; run++) {
          *reinterpret_cast<uint32_t*>(row + offsetInTile(index, run * kChunkBytes)) =
              packPair(softmax.scores[run][2 * half], softmax.scores[run][2 * half + 1]);
        }
        if (threadIdx.x % 4 == 0) handover.decays[index] = half ? decay.y : decay.x;
      }
      const RowTotals totals = more ? RowTotals{} : softmax.takeTotals();
#pragma unroll
      for (int half = 0; half < 2 && !more && threadIdx.x % 4 == 0; half++) {
        const auto [factor, logWeight] = totals[half];
        const int index = queryIndex(half);
        handover.factors[index] = factor * schedule.op.cacheScale;
        handover.means[index] = Query<kWarpgroupQueries>(schedule, note, index).mean(schedule, note, logWeight, true);
      }
      exposeToAsyncUnits();
      handover.weighed.arrive();
      // Adding this tile would slow the next one's scores, and then leave the tensor cores idle during its softmax.
      RingCursor next = cursor;
      next.advance(kStages);
      owedTurn = more && hasPassed(shared.full(next.stage), next.parity) ? &handover.turn : nullptr;
      if (!owedTurn) handover.turn.arrive();
    }
  }
}

// The cache's order makes each four of the lane's pairs a run.
__device__ void writeMeans(const Handover& handover, int firstDimension, const float (&sums)[kHalfDimensions / 8][4]) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    Mean* const mean = handover.means[queryIndex(half)];
    if (!mean) continue;
    const float factor = handover.factors[queryIndex(half)];
#pragma unroll
    for (int run = 0; run < kHalfDimensions / kRun; run += 4) {
      Run<float, kRun> values;
#pragma unroll
      for (int i = 0; i < kRun; i++) values[i] = sums[run + i / 2][2 * half + i % 2] * factor;
      storeRun(mean->values + firstDimension + (run + threadIdx.x % 4) * kRun, values);
    }
  }
}

template <typename Cached>
__device__ void accumulate(Shared<Cached>& shared, int firstDimension) {
  for (RingCursor cursor;;) {
    float sums[kHalfDimensions / 8][4] = {};
    for (bool more = true; more; cursor.advance(kStages)) {
      Handover& handover = shared.handovers[cursor.stage];
      handover.weighed.wait(cursor.parity);
      if (shared.ring.notes[cursor.stage].rows == 0) return;
      const float decays[] = {handover.decays[queryIndex(0)], handover.decays[queryIndex(1)]};
      if (__any_sync(kAllLanes, decays[0] != 1 || decays[1] != 1)) {
#pragma unroll
        for (int i = 0; i < kHalfDimensions / 2; i++) sums[i / 4][i % 4] *= decays[i % 4 / 2];
      }
      const uint32_t tile = sharedAddress(shared.tiles[cursor.stage]);
      const Operand weights(sharedAddress(shared.weights[cursor.stage]));
      const Operand latents(tile + firstDimension / kSlabDimensions * kGroupSlabBytes, kGroupSlabBytes);
      pin(sums);
      handover.turn.wait(cursor.parity);
      beginProducts();
#pragma unroll
      for (int step = 0; step < kKeys / 16; step++) {
        const Operand a = weights + step * kProductDepthBytes, b = latents + 2 * step * Group::kBytes;
        addLatents<0>(sums, a, b), addLatents<128>(sums, a, b);
      }
      commitProducts();
      awaitProducts<0>();
      pin(sums);
      more = shared.ring.notes[cursor.stage].tilesLeft > 0;
      if (!more) writeMeans(handover, firstDimension, sums);
      __syncwarp();
      if (threadIdx.x % kWarp == 0) shared.ring.empty[cursor.stage].arrive();
    }
  }
}

template <typename Cached>
__global__ void __launch_bounds__(kThreads, 1) warpgroupAttention(const __grid_constant__ Schedule schedule) {
#if __CUDA_ARCH__ == 900
  auto& shared = *reinterpret_cast<Shared<Cached>*>(dynamicSharedMemory());
  letNextKernelStart();
  if (threadIdx.x < kStages) {
    shared.handovers[threadIdx.x].weighed.initialize(kWarpgroup);
    shared.handovers[threadIdx.x].turn.initialize(kWarpgroup);
    shared.widened[threadIdx.x].initialize(kWideners * kWarp);
  }
  shared.ring.start(schedule, 2 * kWarpgroup / kWarp);
  const int role = uniform(threadIdx.x / kWarpgroup);
  if (role == 0) {
    growRegisters<168>();
    awaitEarlierKernels();
    score(schedule, shared);
  } else if (role < 3) {
    growRegisters<160>();
    accumulate(shared, (role - 1) * kHalfDimensions);
  } else {
    shrinkRegisters<24>();
    if (uniform(threadIdx.x % kWarpgroup / kWarp) == kWideners) {
      const uint32_t tiles = sharedAddress(shared.tiles) + Group::kBytes - TokenGroup<Cached>::kBytes;
      shared.ring.template fill<Group::kBytes>(schedule, tiles);
    } else if constexpr (sizeof(Cached) == 1) {
      widen(shared);
    }
  }
#endif
}

}  // namespace

AbsorbedLaunch compileWarpgroupAttention(Context& context, const LatentAttentionOp& op) {
  const auto kernel = context.load(op.cache.dtype == DType::f8 ? warpgroupAttention<f8> : warpgroupAttention<bf16>);
  static_assert(sizeof(Shared<f8>) == sizeof(Shared<bf16>));
  return [&context, kernel](const Absorbed& pass) {
    const Schedule schedule(context, pass, kWarpgroupQueries, context.multiprocessors);
    context.launch(kernel, {dim3(schedule.partitions * schedule.headGroups), kThreads, sizeof(Shared<f8>)}, schedule);
  };
}

}  // namespace octavo::cuda::latent
