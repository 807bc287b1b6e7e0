// The last kernel of the absorbed form: merges each query's means, and multiplies by its head's value expansion.
//
// A block keeps half of a head's expansion in registers, 64 columns in each warp. The eight columns of a product are
// rows of the step. With few rows, `spread` columns share the means of one.
#include <algorithm>
#include <bit>

#include "cuda/attention/softmax.cuh"
#include "cuda/latent/kernels.h"

namespace octavo::cuda::latent {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kColumnBits = 3, kColumns = 1 << kColumnBits;
constexpr int kStages = 8;
// A small step is placed as by Context::oneBlockEach, even if the kernel before leaves whole multiprocessors free.
constexpr int kSmallStepRows = 32;
constexpr int kOverHalfSharedBytes = 114 * 1024;
// A row with more spills than this for each of its columns would hold up its tile, so it gets a whole one.
constexpr int kMostSpillsEach = 40;
static_assert(kMostSpillsEach >= kStrands);
constexpr int kMostBlockRows = kThreads;
constexpr int kValues = 64, kBlocksPerHead = kValueSize / kValues, kValueTiles = kValues / 16;
constexpr int kRuns = kLatentSize / kWarps / kRun / 4;  // of a lane

__device__ int dimensionOf(int run) { return ((threadIdx.x / kWarp * kRuns + run) * 4 + threadIdx.x % 4) * kRun; }

// The lane's runs of one mean.
struct Part {
  Pairs runs[kRuns];
  float logWeight;
};

// A mean on its way through shared memory, padded against bank conflicts.
struct Slot {
  Pairs runs[kLatentSize / kRun];
  float logWeight, padding[15];
};

struct Shared {
  Slot slots[kStages][kColumns];
  float sums[kWarps][kColumns][kValues + 4];
  int spills[kMostBlockRows], firstSpills[kMostBlockRows];  // -1 spills: the row is not written
  int longCount, longRows[kMostBlockRows];                  // those with more than kMostSpillsEach
};

// Streams means through a ring, each warp copying those of one column. A tile of rows takes one turn for its own
// means, then as many as its most split row needs. The whole block must make each call.
class PartStream {
 public:
  __device__ PartStream(const Absorbed& pass, Shared& shared, int head, int firstRow, int rows, int spreadBits)
      : pass_(pass),
        shared_(shared),
        means_(pass.means + pass.indexOf(firstRow, head)),
        rows_(rows),
        spreadBits_(spreadBits) {}

  // Each thread passes whether the row of its index is live, and learns whether it has more than `mostSpills`, and
  // so is left out.
  __device__ bool start(bool live, int mostSpills) {
    requestOwn(0);
    const Mean& mean = means_[threadIdx.x * pass_.op.heads];
    const int spills = live ? mean.spills : -1;
    shared_.spills[threadIdx.x] = spills > mostSpills ? -1 : spills;
    shared_.firstSpills[threadIdx.x] = live ? mean.firstSpill : 0;
    __syncthreads();
    findSpills();
#pragma unroll 1
    for (int stage = 1; stage < kStages - 1; stage++) request(stage);
    return spills > mostSpills;
  }

  __device__ int spillTurnsOf(int tileRow) const {
    const int spills = shared_.spills[rowOf(tileRow, threadIdx.x % kColumns)];
    return (__reduce_max_sync(kAllLanes, max(spills, 0)) + spread() - 1) >> spreadBits_;
  }

  __device__ Part take() {
    awaitCopies<kStages - 2>();
    __syncthreads();
    const Slot& slot = shared_.slots[stage_][threadIdx.x % kWarp / 4];
    Part part;
#pragma unroll
    for (int run = 0; run < kRuns; run++) part.runs[run] = slot.runs[dimensionOf(run) / kRun];
    part.logWeight = slot.logWeight;
    request((stage_ + kStages - 1) % kStages);
    stage_ = (stage_ + 1) % kStages;
    return part;
  }

 private:
  __device__ int spread() const { return 1 << spreadBits_; }
  __device__ int share() const { return column_ & spread() - 1; }
  __device__ int rowOf(int tileRow, int column) const { return tileRow + (column >> spreadBits_); }

  __device__ void findSpills() {
    const int row = rowOf(tileRow_, column_);
    turnsLeft_ = spillTurnsOf(tileRow_);
    spillsLeft_ = shared_.spills[row] - share();
    spill_ = shared_.firstSpills[row] + share() * pass_.spillStride;
  }

  __device__ void request(int stage) {
    if (turnsLeft_ > 0) {
      copy(stage, pass_.spills + spill_, spillsLeft_ > 0);
      turnsLeft_--, spillsLeft_ -= spread(), spill_ += pass_.spillStride << spreadBits_;
    } else if (tileRow_ += kColumns >> spreadBits_; tileRow_ < rows_) {
      requestOwn(stage);
      findSpills();
    } else {
      commitCopies();
    }
  }

  __device__ void requestOwn(int stage) {
    const int row = rowOf(tileRow_, column_);
    copy(stage, means_ + row * pass_.op.heads, row < rows_ && share() == 0);
  }

  // An absent mean weighs nothing.
  __device__ void copy(int stage, const Mean* mean, bool present) {
    Slot& slot = shared_.slots[stage][column_];
    const int lane = threadIdx.x % kWarp;
    if (!present) mean = pass_.means;
#pragma unroll
    for (int run = 0; run < kLatentSize / kRun; run += kWarp) {
      copyOrZero(sharedAddress(slot.runs + run + lane), mean->values + (run + lane) * kRun, present);
    }
    if (lane == 0 && present) copyOrZero(sharedAddress(&slot.logWeight), &mean->logWeight);
    if (lane == 0 && !present) slot.logWeight = -INFINITY;
    commitCopies();
  }

  const Absorbed& pass_;
  Shared& shared_;
  const Mean* const means_;
  const int rows_, spreadBits_;
  const int column_ = uniform(threadIdx.x / kWarp);
  unsigned stage_ = 0;
  // What is requested next.
  int tileRow_ = 0, turnsLeft_ = 0, spillsLeft_ = 0, spill_ = 0;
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

using Weights = Pairs[2 * kValueTiles][kRuns];

// `output` is at the block's values of the first row.
__device__ void projectRows(PartStream& stream, Shared& shared, const Weights& weights, bf16* output, size_t stride,
                            int rows, int spreadBits) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  for (int tileRow = 0; tileRow < rows; tileRow += kColumns >> spreadBits) {
    Part mean = stream.take();
    if (const int turns = stream.spillTurnsOf(tileRow); turns > 0) {
      Merger merger;
      merger.add(mean);
      for (int turn = 0; turn < turns; turn++) merger.add(stream.take());
      merger.finish(1 << spreadBits, mean.runs);
    }
#pragma unroll
    for (int tile = 0; tile < kValueTiles; tile++) {
      float sums[4] = {};
#pragma unroll
      for (int pair = 0; pair < kRuns * kRun / 2; pair += 2) {
        const Pairs &upper = weights[2 * tile][pair / 4], &lower = weights[2 * tile + 1][pair / 4];
        const uint32_t a[] = {upper[pair % 4], lower[pair % 4], upper[pair % 4 + 1], lower[pair % 4 + 1]};
        multiplyAdd(sums, a, mean.runs[pair / 4][pair % 4], mean.runs[pair / 4][pair % 4 + 1]);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) shared.sums[warp][lane % 4 * 2 + i % 2][16 * tile + i / 2 * 8 + lane / 4] = sums[i];
    }
    __syncthreads();
    // Each warp finishes a column.
    const int row = tileRow + (warp >> spreadBits);
    if (warp >> spreadBits << spreadBits != warp || shared.spills[row] < 0) continue;
    Run<float, 2> totals{};
#pragma unroll
    for (int source = 0; source < kWarps; source++) {
      const auto pair = loadRun<2>(&shared.sums[source][warp][2 * lane]);
      totals[0] += pair[0], totals[1] += pair[1];
    }
    storeRun(output + row * stride + 2 * lane, totals);
  }
}

__device__ void projectShare(const Absorbed& pass, Shared& shared, int share, int blockRows, int spreadBits) {
  const LatentAttentionOp& op = pass.op;
  const int head = share / kBlocksPerHead % op.heads, firstValue = share % kBlocksPerHead * kValues;
  int firstRow = pass.firstRow + share / kBlocksPerHead / op.heads * blockRows;
  Weights weights;
#pragma unroll
  for (int i = 0; i < 2 * kValueTiles * kRuns; i++) {
    const int row = head * kExpandedSize + kKeySize + firstValue + i / kRuns * 8 + threadIdx.x % kWarp / 4;
    weights[i / kRuns][i % kRuns] = loadPairs(elementAt<bf16>(op.expansion, row, dimensionOf(i % kRuns)));
  }
  int rows = min(blockRows, pass.liveEnd() - firstRow);
  bool live = int(threadIdx.x) < rows && pass.isAbsorbed(firstRow + threadIdx.x);
  if (threadIdx.x == 0) shared.longCount = 0;
  awaitEarlierKernels();

#pragma unroll 1
  for (int done = 0;; done++) {
    PartStream stream(pass, shared, head, firstRow, rows, spreadBits);
    if (stream.start(live, 1 << spreadBits < kColumns ? kMostSpillsEach << spreadBits : INT32_MAX)) {
      shared.longRows[atomicAdd(&shared.longCount, 1)] = firstRow + threadIdx.x;
    }
    projectRows(stream, shared, weights, op.output.row<bf16>(firstRow) + head * kValueSize + firstValue,
                op.output.stride, rows, spreadBits);
    awaitAllCopies();
    __syncthreads();
    if (done == shared.longCount) return;
    firstRow = shared.longRows[done], rows = 1, spreadBits = kColumnBits, live = threadIdx.x == 0;
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    project(const __grid_constant__ Absorbed pass, int shares, int blockRows, int spreadBits) {
  auto& shared = *reinterpret_cast<Shared*>(dynamicSharedMemory());
  letNextKernelStart();
  for (int share = blockIdx.x; share < shares; share += gridDim.x) {
    projectShare(pass, shared, share, blockRows, spreadBits);
    __syncthreads();
  }
  awaitEarlierKernels();
}

}  // namespace

AbsorbedLaunch compileProjection(Context& context) {
  return [&context, kernel = context.load(project)](const Absorbed& pass) {
    const int rows = pass.endRow - pass.firstRow, blocksPerGroup = pass.op.heads * kBlocksPerHead;
    const bool small = rows <= kSmallStepRows && context.hopper;
    const int groups = std::max(1, (small ? 1 : 2) * context.multiprocessors / blocksPerGroup);
    int spread = pass.strands ? 1 : kColumns;
    while (spread > 1 && rows * spread > groups * kColumns) spread /= 2;
    const int blockRows = std::min(kMostBlockRows, roundUp(ceilDivide(rows, groups), kColumns / spread));
    const int shares = blocksPerGroup * ceilDivide(rows, blockRows);
    Grid grid{dim3(shares), kThreads, sizeof(Shared)};
    if (small) grid = {dim3(context.multiprocessors), kThreads, kOverHalfSharedBytes};
    context.launch(kernel, grid, pass, shares, blockRows, std::countr_zero(unsigned(spread)));
  };
}

}  // namespace octavo::cuda::latent
