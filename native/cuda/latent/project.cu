// The last kernel of the absorbed form: merges each query's means, and multiplies by its head's value expansion.
//
// A block keeps half of a head's expansion in registers, 64 columns in each warp. The eight columns of a product are
// rows of the step. With few rows, `spread` columns share the means of one.
#include <algorithm>

#include "cuda/attention/softmax.cuh"
#include "cuda/latent/kernels.h"

namespace octavo::cuda::latent {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kColumns = 8;
constexpr int kValues = 64, kBlocksPerHead = kValueSize / kValues, kValueTiles = kValues / 16;
constexpr int kRuns = kLatentSize / kWarps / kRun / 4;  // of a lane

__device__ int dimensionOf(int run) { return ((threadIdx.x / kWarp * kRuns + run) * 4 + threadIdx.x % 4) * kRun; }

// The lane's runs of one mean.
struct Part {
  Pairs runs[kRuns];
  float logWeight;

  __device__ void load(const Mean& mean, bool counts) {
#pragma unroll
    for (int run = 0; run < kRuns; run++) runs[run] = loadPairs(mean.values + dimensionOf(run));
    logWeight = counts ? mean.logWeight : -INFINITY;
  }
};

class Merger {
 public:
  __device__ void add(const Part& part) {
    raiseTo(part.logWeight);
    const float weight = fastExp2(part.logWeight - largest_);
    total_ += weight;
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      const Run<float, kRun> values = unpackRun(part.runs[run]);
      for (int i = 0; i < kRun; i++) sums_[run * kRun + i] += weight * values[i];
    }
  }

  // Over each aligned run of `spread` columns. The whole warp must call.
  __device__ void finish(int spread, Pairs (&runs)[kRuns]) {
    for (int distance = 4; distance < 4 * spread; distance *= 2) {
      raiseTo(__shfl_xor_sync(kAllLanes, largest_, distance));
      total_ += __shfl_xor_sync(kAllLanes, total_, distance);
#pragma unroll
      for (int i = 0; i < kRuns * kRun; i++) sums_[i] += __shfl_xor_sync(kAllLanes, sums_[i], distance);
    }
    const float factor = fastReciprocal(total_);
#pragma unroll
    for (int i = 0; i < kRuns * kRun; i += 2) {
      runs[i / kRun][i % kRun / 2] = packPair(sums_[i] * factor, sums_[i + 1] * factor);
    }
  }

 private:
  __device__ void raiseTo(float logWeight) {
    const float largest = fmaxf(largest_, logWeight), decay = fastExp2(largest_ - largest);
    largest_ = largest, total_ *= decay;
#pragma unroll
    for (int i = 0; i < kRuns * kRun; i++) sums_[i] *= decay;
  }

  float sums_[kRuns * kRun] = {};
  float largest_ = kNoScore, total_ = 0;
};

__device__ void loadMerged(const Absorbed& pass, const Mean& mean, bool live, int spread, Pairs (&runs)[kRuns]) {
  constexpr int kInFlight = 3;
  const int share = threadIdx.x % kWarp / 4 & spread - 1;
  Part own;
  own.load(mean, share == 0);
  const int spills = live ? mean.spills : 0, firstSpill = mean.firstSpill;
#pragma unroll
  for (int run = 0; run < kRuns; run++) runs[run] = own.runs[run];
  if (!__any_sync(kAllLanes, spills > 0)) return;

  Merger merger;
  merger.add(own);
  for (int first = share; first < spills; first += kInFlight * spread) {
    Part parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const int spill = first + i * spread;
      parts[i].load(pass.spills[firstSpill + min(spill, spills - 1) * pass.spillStride], spill < spills);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; i++) merger.add(parts[i]);
  }
  merger.finish(spread, runs);
}

__global__ void __launch_bounds__(kThreads, 2) project(const __grid_constant__ Absorbed pass, int spread) {
  __shared__ __align__(8) float partial[kWarps][kColumns][kValues + 4];
  letNextKernelStart();
  const LatentAttentionOp& op = pass.op;
  const int head = blockIdx.x / kBlocksPerHead, firstValue = blockIdx.x % kBlocksPerHead * kValues;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, tileRows = kColumns / spread;
  Pairs weights[2 * kValueTiles][kRuns];
#pragma unroll
  for (int i = 0; i < 2 * kValueTiles * kRuns; i++) {
    const int row = head * kExpandedSize + kKeySize + firstValue + i / kRuns * 8 + lane / 4;
    weights[i / kRuns][i % kRuns] = loadPairs(elementAt<bf16>(op.expansion, row, dimensionOf(i % kRuns)));
  }
  const int end = pass.liveEnd();
  awaitEarlierKernels();

  for (int first = pass.firstRow + blockIdx.y * tileRows; first < end; first += gridDim.y * tileRows) {
    const int row = first + lane / 4 / spread;
    const bool live = pass.isLive(row);
    const unsigned liveLanes = __ballot_sync(kAllLanes, live);
    if (liveLanes == 0) continue;
    Pairs runs[kRuns];
    loadMerged(pass, pass.means[pass.indexOf(min(row, end - 1), head)], live, spread, runs);
    __syncthreads();  // the last tile's sums have been read
#pragma unroll
    for (int tile = 0; tile < kValueTiles; tile++) {
      float sums[4] = {};
#pragma unroll
      for (int pair = 0; pair < kRuns * kRun / 2; pair += 2) {
        const Pairs &upper = weights[2 * tile][pair / 4], &lower = weights[2 * tile + 1][pair / 4];
        const uint32_t a[] = {upper[pair % 4], lower[pair % 4], upper[pair % 4 + 1], lower[pair % 4 + 1]};
        multiplyAdd(sums, a, runs[pair / 4][pair % 4], runs[pair / 4][pair % 4 + 1]);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) partial[warp][lane % 4 * 2 + i % 2][16 * tile + i / 2 * 8 + lane / 4] = sums[i];
    }
    __syncthreads();
    // Each warp finishes a column.
    if (warp % spread != 0 || !(liveLanes >> 4 * warp & 1)) continue;
    Run<float, 2> totals{};
#pragma unroll
    for (int source = 0; source < kWarps; source++) {
      const auto pair = loadRun<2>(&partial[source][warp][2 * lane]);
      totals[0] += pair[0], totals[1] += pair[1];
    }
    storeRun(op.output.row<bf16>(first + warp / spread) + head * kValueSize + firstValue + 2 * lane, totals);
  }
}

}  // namespace

AbsorbedLaunch compileProjection(Context& context) {
  return [&context, kernel = context.load(project)](const Absorbed& pass) {
    const int rows = pass.endRow - pass.firstRow, blocksPerGroup = pass.op.heads * kBlocksPerHead;
    const int mostGroups = std::max(1, 2 * context.multiprocessors / blocksPerGroup);
    int spread = kColumns;
    while (spread > 1 && rows * spread > mostGroups * kColumns) spread /= 2;
    const int groups = std::min(mostGroups, ceilDivide(rows * spread, kColumns));
    context.launch(kernel, {dim3(blocksPerGroup, groups), kThreads}, pass, spread);
  };
}

}  // namespace octavo::cuda::latent
