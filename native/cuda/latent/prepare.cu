// The first kernel of latent attention. Its first blocks take a row each, rotate it and add it to the cache. The
// others absorb queries: each warp keeps 32 columns of one head's key expansion in registers, and takes row after row.
#include <algorithm>

#include "cuda/latent/kernels.h"
#include "cuda/reduce.cuh"

namespace octavo::cuda::latent {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerHead = kLatentSize / kThreads;
constexpr int kResidentBlocks = 4;
constexpr int kRopeRuns = kRopeSize / kRun;
constexpr int kTileTokens = 16;
constexpr int kStages = 4;

// Rows are padded against bank conflicts.
using QueryTile = Pairs[kTileTokens][kKeySize / kRun + 4];

// Of the thread's run of any rotated part.
class Rotation {
 public:
  __device__ Rotation(const Rope& rope, int position) {
#pragma unroll
    for (int pair = 0; pair < kRun / 2; pair++) {
      const int index = threadIdx.x % kRopeRuns * kRun / 2 + pair;
      const float frequency = rope.frequencies ? rope.frequencies.row<float>(0)[index] : 0;
      const double turns = __fmul_rn(position, frequency) * (0.5 * M_1_PI);
      sincospif(2 * static_cast<float>(turns - rint(turns)), &sines_[pair], &cosines_[pair]);
      sines_[pair] *= rope.gain, cosines_[pair] *= rope.gain;
    }
  }

  __device__ Run<float, kRun> operator()(const Pairs& pairs) const {
    Run<float, kRun> rotated;
#pragma unroll
    for (int pair = 0; pair < kRun / 2; pair++) {
      const auto [x, y] = unpackPair(pairs[pair]);
      rotated[2 * pair] = x * cosines_[pair] - y * sines_[pair];
      rotated[2 * pair + 1] = y * cosines_[pair] + x * sines_[pair];
    }
    return rotated;
  }

 private:
  float cosines_[kRun / 2], sines_[kRun / 2];
};

__device__ void rotateQueries(const LatentAttentionOp& op, int row, const Rotation& rotate) {
  constexpr int kHeadsAtOnce = kThreads / kRopeRuns, kInFlight = 8;
  bf16* const runs = op.queries.row<bf16>(row) + kKeySize + threadIdx.x % kRopeRuns * kRun;
  for (int first = threadIdx.x / kRopeRuns; first < op.heads; first += kInFlight * kHeadsAtOnce) {
    Pairs pairs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      if (const int head = first + i * kHeadsAtOnce; head < op.heads) pairs[i] = loadPairs(runs + head * kQuerySize);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      if (const int head = first + i * kHeadsAtOnce; head < op.heads) {
        storeRun(runs + head * kQuerySize, rotate(pairs[i]));
      }
    }
  }
}

// Thread t has run t of the token.
template <typename Cached>
__device__ void appendRow(const LatentAttentionOp& op, const Step& step, int row) {
  using Group = TokenGroup<Cached>;
  constexpr int kLatentRuns = kLatentSize / kRun;
  if (row >= step.tokens) return awaitEarlierKernels();
  const Sequence& sequence = step.sequenceOfRow(row);
  const int position = sequence.positionOf(row), token = position % kGroupTokens, run = threadIdx.x;
  const bool isLast = row == sequence.firstRow + sequence.rowCount - 1;
  uint8_t* const group = Group::find(op, step.at(sequence.blocks), position);
  const Rotation rotate(op.rope, position);
  const auto weights = loadRun<kRun>(op.latentNorm.weight.row<float>(0) + run % kLatentRuns * kRun);
  awaitEarlierKernels();

  const bf16* source = op.compressed.row<bf16>(row);
  const Pairs own = loadPairs(source + min(run * kRun, kTokenSize - kRun));
  const Pairs other = loadPairs(source + (run ^ kWarp) % kLatentRuns * kRun);
  if (op.rope.frequencies) rotateQueries(op, row, rotate);
  Run<float, kRun> values = unpackRun(own);
  if (run < kLatentRuns) {
    const Run<float, kRun> others = unpackRun(other);
    float squares = 0;
    for (int i = 0; i < kRun; i++) squares += values[i] * values[i] + others[i] * others[i];
    const float factor = rsqrtf(reduceLanes(squares, Sum{}) / kLatentSize + op.latentNorm.epsilon);
    for (int i = 0; i < kRun; i++) values[i] *= factor * weights[i];
  } else {
    values = rotate(own);
  }
  if (run >= kTokenSize / kRun) return;

  for (int i = 0; i < kRun; i++) values[i] *= __frcp_rn(op.cacheScale);
  Run<uint32_t, Group::kRunWords> words;
  storeRun(reinterpret_cast<Cached*>(&words), values);
#pragma unroll
  for (int word = 0; word < Group::kRunWords; word++) Group::wordOf(group, token, run, word) = words[word];
  // Groups are read whole, and a weight of zero would not hide a stale NaN.
  for (int later = token + 1; isLast && run < Group::kChunks && later < kGroupTokens; later++) {
    *reinterpret_cast<uint4*>(group + Group::offsetOf(later, run)) = {};
  }
}

// Lane l reads runs l % 4, l % 4 + 4, ... of a query. Column 4 c + j of the warp's 32 is column c of its jth product,
// which leaves the lane with a whole run of the result.
__device__ void absorb(const Absorbed& pass, int block, int rowGroups) {
  constexpr int kRuns = kKeySize / kRun / 4;
  const LatentAttentionOp& op = pass.op;
  const int head = block / kBlocksPerHead % op.heads, rowGroup = block / kBlocksPerHead / op.heads;
  if (rowGroup >= rowGroups) return awaitEarlierKernels();
  const int column = block % kBlocksPerHead * kThreads + threadIdx.x / kWarp * kWarp;
  const int line = threadIdx.x % kWarp / 4, quad = threadIdx.x % 4;
  uint32_t weights[kRuns * kRun / 2][4];
#pragma unroll
  for (int pair = 0; pair < kRuns * kRun / 2; pair++) {
    const auto load = [&](int which) {
      const int dimension = (pair / 4 * 4 + quad) * kRun + pair % 4 * 2 + which;
      return *reinterpret_cast<const uint2*>(
          elementAt<bf16>(op.expansion, head * kExpandedSize + dimension, column + 4 * line));
    };
    const uint2 even = load(0), odd = load(1);
    weights[pair][0] = __byte_perm(even.x, odd.x, 0x5410), weights[pair][1] = __byte_perm(even.x, odd.x, 0x7632);
    weights[pair][2] = __byte_perm(even.y, odd.y, 0x5410), weights[pair][3] = __byte_perm(even.y, odd.y, 0x7632);
  }
  const int end = pass.liveEnd(), start = pass.firstRow + rowGroup * kTileTokens, stride = rowGroups * kTileTokens;
  auto* const ring = reinterpret_cast<QueryTile*>(dynamicSharedMemory());
  const auto request = [&](int turn) {
    constexpr int kQueryRuns = kKeySize / kRun;
    for (int i = threadIdx.x; start + turn * stride < end && i < kTileTokens * kQueryRuns; i += kThreads) {
      const bf16* query =
          op.queries.row<bf16>(min(start + turn * stride + i / kQueryRuns, end - 1)) + head * kQuerySize;
      copyOrZero(sharedAddress(&ring[turn % kStages][i / kQueryRuns][i % kQueryRuns]), query + i % kQueryRuns * kRun);
    }
    commitCopies();
  };
  awaitEarlierKernels();

#pragma unroll 1
  for (int turn = 0; turn < kStages - 1; turn++) request(turn);
  for (int turn = 0, first = start; first < end; turn++, first += stride) {
    awaitCopies<kStages - 2>();
    __syncthreads();
    request(turn + kStages - 1);
    Pairs queries[2][kRuns];
#pragma unroll
    for (int i = 0; i < 2 * kRuns; i++) {
      queries[i / kRuns][i % kRuns] = ring[turn % kStages][line + i / kRuns * 8][i % kRuns * 4 + quad];
    }
    float sums[4][4] = {};
#pragma unroll
    for (int pair = 0; pair < kRuns * kRun / 2; pair += 2) {
      const Pairs &upper = queries[0][pair / 4], &lower = queries[1][pair / 4];
      const uint32_t a[] = {upper[pair % 4], lower[pair % 4], upper[pair % 4 + 1], lower[pair % 4 + 1]};
#pragma unroll
      for (int j = 0; j < 4; j++) multiplyAdd(sums[j], a, weights[pair][j], weights[pair + 1][j]);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Run<float, kRun> values;
#pragma unroll
      for (int i = 0; i < kRun; i++) values[i] = sums[i % 4][2 * half + i / 4];
      const int row = first + line + 8 * half;
      if (row < end) storeRun(pass.queries + pass.indexOf(row, head) * kLatentSize + column + quad * kRun, values);
    }
  }
}

template <typename Cached>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    prepare(const __grid_constant__ Absorbed pass, int appendedRows, int rowGroups) {
  letNextKernelStart();
  if (blockIdx.x < appendedRows) return appendRow<Cached>(pass.op, *pass.step, blockIdx.x);
  absorb(pass, blockIdx.x - appendedRows, rowGroups);
}

}  // namespace

std::function<void(const Absorbed&, int)> compilePreparation(Context& context, const LatentAttentionOp& op) {
  const auto kernel = context.load(op.cache.dtype == DType::f8 ? prepare<f8> : prepare<bf16>);
  const int blocksPerGroup = op.heads * kBlocksPerHead;
  return [=, &context](const Absorbed& pass, int appendedRows) {
    const bool small = appendedRows > 0 && appendedRows + blocksPerGroup <= context.multiprocessors;
    const int room = small ? context.multiprocessors - appendedRows : kResidentBlocks * context.multiprocessors;
    const int tiles = ceilDivide(pass.endRow - pass.firstRow, kTileTokens);
    const int rowGroups = std::min(std::max(1, room / blocksPerGroup), tiles);
    const Grid fitted{dim3(appendedRows + rowGroups * blocksPerGroup), kThreads,
                      std::min(kStages, tiles) * sizeof(QueryTile)};
    context.launch(kernel, small ? context.oneBlockEach(kThreads) : fitted, pass, appendedRows, rowGroups);
  };
}

}  // namespace octavo::cuda::latent
