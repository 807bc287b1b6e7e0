// The absorbed form for up to 16 queries a block, on mma.sync, where the cost is reading the cache.
//
// Each of four warps takes a quarter of the dimensions, of the scores and of the means alike, so its queries stay in
// registers. They add up their scores through shared memory, and each runs the same softmax.
#include "cuda/attention/softmax.cuh"
#include "cuda/latent/schedule.cuh"

namespace octavo::cuda::latent {
namespace {

constexpr int kWarps = 4, kThreads = (kWarps + 1) * kWarp;
constexpr int kKeys = 32;
constexpr int kFewRows = 8;
constexpr int kWarpDimensions = kLatentSize / kWarps;
constexpr int kSteps = kWarpDimensions / 16;  // and one more, of the rotated part

template <typename Cached>
struct Shared {
  static constexpr int kStages = 4 / sizeof(Cached);
  using Ring = KeyRing<kKeys, kStages, Cached>;

  uint8_t tiles[kStages][Ring::kGroups][TokenGroup<Cached>::kBytes];
  Run<float, 4> scores[2][kWarps][Ring::kGroups][kWarp];
  Ring ring;
};

template <typename Cached>
class Attender {
  using Group = TokenGroup<Cached>;
  static constexpr bool kWidened = Group::kWidened;
  static constexpr int kStepChunks = sizeof(Cached);
  using Weights = Softmax<kWarpDimensions, kKeys, Cached>;
  using Math = Operands<Cached>;

 public:
  __device__ Attender(const Schedule& schedule, Shared<Cached>& shared) : schedule_(schedule), shared_(shared) {}

  __device__ void run() {
    auto& ring = shared_.ring;
    for (RingCursor cursor;;) {
      ring.landed[cursor.stage].wait(cursor.parity);
      if (ring.notes[cursor.stage].rows == 0) return;
      loadQuery(0, ring.notes[cursor.stage]), loadQuery(1, ring.notes[cursor.stage]);
      Weights softmax;
      for (bool more = true; more; cursor.advance(Shared<Cached>::kStages)) {
        ring.landed[cursor.stage].wait(cursor.parity);
        const TileNote& note = ring.notes[cursor.stage];
        // Lane l names token l of the tile, so each load of four matrices is one chunk of all its keys.
        const uint32_t group = sharedAddress(shared_.tiles[cursor.stage][lane_ / kGroupTokens]);
        score(group, softmax.scores);
        addUp(cursor.stage % 2, softmax.scores);
        if (note.lastSeen < kKeys) {
#pragma unroll
          for (int half = 0; half < 2; half++) softmax.mask(half, 0, note.lastSeen + queryOf(half, note).rowInItem);
        }
        softmax.rescale(softmax.exponentiate(schedule_.op.scale * schedule_.op.cacheScale));
        accumulate(group, softmax);
        more = note.tilesLeft > 0;
        if (!more) {
          const RowTotals totals = softmax.takeTotals();
          write(0, note, softmax, totals[0]), write(1, note, softmax, totals[1]);
        }
        __syncwarp();
        if (lane_ == 0) ring.empty[cursor.stage].arrive();
      }
    }
  }

 private:
  __device__ Query<kWarpQueries> queryOf(int half, const TileNote& note) const {
    return {schedule_, note, lane_ / 4 + 8 * half};
  }

  // Of the warp's share of the lane's token. The share starts a slab, so chunks are a constant's XOR or sum away.
  __device__ uint32_t latentChunk(uint32_t group, int chunk) const {
    const uint32_t first = group + Group::offsetOf(lane_ % kGroupTokens, warp_ * kSteps * kStepChunks);
    return kWidened ? first + Group::offsetOf(0, chunk)
                    : (first ^ chunk % 8 * kChunkBytes) + chunk / 8 * kGroupSlabBytes;
  }
  __device__ uint32_t rotatedChunk(uint32_t group, int chunk) const {
    return group + Group::offsetOf(lane_ % kGroupTokens, (kWarps * kSteps + warp_) * kStepChunks + chunk);
  }

  __device__ void loadQuery(int half, const TileNote& note) {
    const auto query = queryOf(half, note);
    const auto keep = [&](int step, uint32_t low, uint32_t high) {
      queries_[step][half] = Math::fromBf16(low), queries_[step][half + 2] = Math::fromBf16(high);
    };
    const bf16* absorbed = query.absorbed(schedule_, note) + warp_ * kWarpDimensions + lane_ % 4 * kRun;
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      const Pairs pairs = loadPairs(absorbed + 16 * step);
      keep(step, pairs[0], pairs[1]), keep(step + 1, pairs[2], pairs[3]);
    }
    const bf16* rotated = query.rotated(schedule_, note) + (warp_ / 2 * 4 + lane_ % 4) * kRun + warp_ % 2 * kRun / 2;
    const uint2 pairs = *reinterpret_cast<const uint2*>(rotated);
    keep(kSteps, pairs.x, pairs.y);
  }

  __device__ void score(uint32_t group, float (&scores)[kKeys / 8][4]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 2; i++) scores[i / 4][i % 4] = 0;
#pragma unroll
    for (int step = 0; step <= kSteps; step++) {
      const auto chunkAt = [&](int chunk) {
        return step < kSteps ? latentChunk(group, step * kStepChunks + chunk) : rotatedChunk(group, chunk);
      };
      uint32_t low[4], high[4];
      loadMatrices(low, chunkAt(0));
      if (!kWidened) loadMatrices(high, chunkAt(1));
#pragma unroll
      for (int i = 0; i < kKeys / 8; i++) {
        if constexpr (kWidened) Math::template widen<1>(low[i], low[i], high[i]);
        Math::multiplyAdd(scores[i], queries_[step], low[i], high[i]);
      }
    }
  }

  // Stages alternate between two buffers, so one barrier a tile is enough.
  __device__ void addUp(int buffer, float (&scores)[kKeys / 8][4]) const {
    auto& parts = shared_.scores[buffer];
#pragma unroll
    for (int i = 0; i < kKeys / 8; i++)
      parts[warp_][i][lane_] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
    syncThreads(1, kWarps * kWarp);
#pragma unroll
    for (int i = 0; i < kKeys / 8; i++) {
      const Run<float, 4> a = parts[0][i][lane_], b = parts[1][i][lane_], c = parts[2][i][lane_],
                          d = parts[3][i][lane_];
      for (int j = 0; j < 4; j++) scores[i][j] = (a[j] + b[j]) + (c[j] + d[j]);
    }
  }

  __device__ void accumulate(uint32_t group, Weights& softmax) const {
    uint32_t weights[2][4];
    softmax.weights(0, weights[0]), softmax.weights(16, weights[1]);
#pragma unroll
    for (int chunk = 0; chunk < kSteps * kStepChunks; chunk++) {
      uint32_t b[4];
      loadMatricesTransposed(b, latentChunk(group, chunk));
#pragma unroll
      for (int i = 0; i < 2; i++) {
        if constexpr (kWidened) {
          uint32_t even[2], odd[2];
          for (int j = 0; j < 2; j++) Math::template widen<2>(b[2 * i + j], even[j], odd[j]);
          Math::multiplyAdd(softmax.sums[2 * chunk], weights[i], even[0], even[1]);
          Math::multiplyAdd(softmax.sums[2 * chunk + 1], weights[i], odd[0], odd[1]);
        } else {
          multiplyAdd(softmax.sums[chunk], weights[i], b[2 * i], b[2 * i + 1]);
        }
      }
    }
  }

  // The cache's order makes each four of the lane's pairs a run.
  __device__ void write(int half, const TileNote& note, Weights& softmax, RowTotal total) const {
    Pairs runs[kSteps / 2];
    int count = 0;
    const float factor = total.factor * schedule_.op.cacheScale;
    softmax.forEachPair(half, [&](int, float low, float high) {
      runs[count / 4][count % 4] = packPair(low * factor, high * factor);
      count++;
    });
    Mean* mean = queryOf(half, note).mean(schedule_, note, total.logWeight, warp_ == 0 && lane_ % 4 == 0);
    if (!mean) return;
#pragma unroll
    for (int run = 0; run < kSteps / 2; run++) {
      reinterpret_cast<Pairs*>(mean->values + warp_ * kWarpDimensions)[4 * run + lane_ % 4] = runs[run];
    }
  }

  const Schedule& schedule_;
  Shared<Cached>& shared_;
  const int warp_ = uniform(threadIdx.x / kWarp), lane_ = threadIdx.x % kWarp;
  uint32_t queries_[kSteps + 1][4];
};

template <typename Cached>
__global__ void __launch_bounds__(kThreads, 2) warpAttention(const __grid_constant__ Schedule schedule) {
  auto& shared = *reinterpret_cast<Shared<Cached>*>(dynamicSharedMemory());
  letNextKernelStart();
  shared.ring.start(schedule, kWarps);
  if (uniform(threadIdx.x / kWarp) == kWarps) {
    return shared.ring.template fill<TokenGroup<Cached>::kBytes>(schedule, sharedAddress(shared.tiles));
  }
  awaitEarlierKernels();
  Attender<Cached>(schedule, shared).run();
}

}  // namespace

AbsorbedLaunch compileWarpAttention(Context& context, const LatentAttentionOp& op) {
  const auto kernel = context.load(op.cache.dtype == DType::f8 ? warpAttention<f8> : warpAttention<bf16>);
  static_assert(sizeof(Shared<f8>) >= sizeof(Shared<bf16>));
  return [&context, kernel](const Absorbed& pass) {
    // A second block hides the first one's waits, but keeps out the kernels before and after, which a small step needs.
    const int resident = pass.endRow - pass.firstRow > kFewRows ? 2 : 1;
    const Schedule schedule(context, pass, kWarpQueries, resident * context.multiprocessors);
    context.launch(kernel, {dim3(schedule.partitions * schedule.headGroups), kThreads, sizeof(Shared<f8>)}, schedule);
  };
}

}  // namespace octavo::cuda::latent
