// Attention for sequences with one new token, whose cost is reading the cache.
//
// A block takes up to 16 query heads of one KV head, over one part of the keys. Its warps take turns at pieces of
// those keys, each through its own ring, which it fills before the previous kernel ends.
#include "cuda/attention/flash.cuh"
#include "cuda/attention/kernels.h"

namespace octavo::cuda {
namespace {

constexpr int kWideWarps = 4;

struct Parameters {
  AttentionOp op;
  const Step* step;
  const StepPlan* plan;
  float* parts;        // [part of a split sequence][head][Mean]
  unsigned* arrivals;  // [first part of a split sequence][block]; zero between launches
  int stages;          // 2 or 3
  int headTiles;       // blocks for each KV head
  int placeHolders;    // blocks that stay until their wait even with no work
};

// A weighted mean of values, with the base-2 logarithm of its weight, so that means can be merged.
template <int kHeadSize>
struct alignas(16) Mean {
  float values[kHeadSize];
  float logWeight;
};

template <int kHeadSize, typename Cached, int kWarps>
class Decoder {
  static constexpr int kThreads = kWarps * kWarp;
  using Rows = HeadRows<kHeadSize, Cached>;

 public:
  static constexpr int kKeys = Rows::kRowBytes > 128 ? 16 : 32;
  static constexpr int kStageBytes = 2 * kKeys * Rows::kPitch;
  static_assert(2 * kStageBytes >= kQueryTileRows * sizeof(Mean<kHeadSize>), "a ring also holds its warp's result");

  static size_t sharedBytes(int stages) { return sizeof(Shared) + kWarps * stages * kStageBytes; }

  // Followed by the rings.
  struct alignas(16) Shared {
    uint8_t queries[kQueryTileRows * Rows::kQueryPitch];
    Cached newest[2][kHeadSize];  // key and value
    HeadTables<kHeadSize> tables;
    bool mergesParts;
  };

  __device__ Decoder(const Parameters& parameters, const AttentionWork& work, int block, Shared& shared)
      : parameters_(parameters), op_(parameters.op), work_(work), block_(block), shared_(shared) {
    kvHead_ = block / parameters.headTiles;
    firstHead_ = op_.firstHeadOf(kvHead_) + block % parameters.headTiles * kQueryTileRows;
    heads_ = min(kQueryTileRows, op_.firstHeadOf(kvHead_ + 1) - firstHead_);
    firstKey_ = op_.firstKeySeenFrom(work.position);
    const int pieces = work.position / kKeys + 1 - firstKey_ / kKeys;
    firstPiece_ = firstKey_ / kKeys + pieces * work.part / work.parts + threadIdx.x / kWarp;
    endPiece_ = firstKey_ / kKeys + pieces * (work.part + 1) / work.parts;
  }

  __device__ void run() {
    if (heads_ <= 0) return;
    const int stages = parameters_.stages;
    const int blocks[] = {blockOf(firstPiece_), blockOf(firstPiece_ + kWarps), blockOf(firstPiece_ + 2 * kWarps)};
    int nextBlock = blockOf(firstPiece_ + stages * kWarps);
    const int newestBlock = blockIds()[blockIndexOf(op_, work_.position)];
    shared_.tables.fill(op_, work_.position);
#pragma unroll
    for (int stage = 0; stage < 3; stage++) {
      if (stage < stages) copyPiece(firstPiece_ + stage * kWarps, blocks[stage], stage);
    }
    __syncthreads();
    awaitEarlierKernels();
    prepareHeads(newestBlock);
    __syncthreads();

    FlashWarp<kHeadSize, Cached, 1, kKeys> flash;
    auto& softmax = flash.tiles[0];
    RingCursor cursor;
    for (int piece = firstPiece_; piece < endPiece_; piece += kWarps, cursor.advance(stages)) {
      stages == 2 ? awaitCopies<1>() : awaitCopies<2>();
      __syncwarp();
      uint8_t* keys = ring(threadIdx.x / kWarp) + cursor.stage * kStageBytes;
      const int first = firstKey_ - piece * kKeys, last = work_.position - piece * kKeys;
      if (last < kKeys) insertNewest(keys + last * Rows::kPitch);
      flash.score(sharedAddress(shared_.queries), sharedAddress(keys));
      if (first > 0 || last < kKeys) softmax.mask(0, first, last), softmax.mask(1, first, last);
      flash.accumulate(op_, sharedAddress(keys + kKeys * Rows::kPitch));
      __syncwarp();
      copyPiece(piece + stages * kWarps, nextBlock, cursor.stage);
      nextBlock = blockOf(piece + (stages + 1) * kWarps);
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (8 * half >= heads_) break;
      Mean<kHeadSize>& mean = warpMean(threadIdx.x / kWarp, threadIdx.x % kWarp / 4 + 8 * half);
      const float logWeight =
          softmax.finish(half, 1, [&](int at, Run<float, 2> pair) { storeRun(mean.values + at, pair); });
      if (threadIdx.x % 4 == 0) mean.logWeight = logWeight;
    }
    __syncthreads();
    writeOutput();
  }

 private:
  __device__ uint8_t* ring(int warp) const {
    return reinterpret_cast<uint8_t*>(&shared_ + 1) + warp * parameters_.stages * kStageBytes;
  }
  __device__ Mean<kHeadSize>& warpMean(int warp, int head) const {
    return reinterpret_cast<Mean<kHeadSize>*>(ring(warp))[head];
  }
  __device__ Mean<kHeadSize>& partMean(int part, int head) const {
    return reinterpret_cast<Mean<kHeadSize>*>(
        parameters_.parts)[(work_.firstPart + part) * op_.heads + firstHead_ + head];
  }
  __device__ const int32_t* blockIds() const { return parameters_.step->at(work_.blocks); }

  // The block of the lane's key in a piece, or -1 if the cache does not hold that key yet.
  __device__ int blockOf(int piece) const {
    const int position = piece * kKeys + threadIdx.x % kKeys;
    return piece < endPiece_ && position < work_.position ? blockIds()[blockIndexOf(op_, position)] : -1;
  }

  __device__ void copyPiece(int piece, int block, int stage) const {
    if (piece < endPiece_) {
      const uint32_t row = block < 0 ? kAbsentRow : keyRowOf(op_, block, kvHead_, piece * kKeys + threadIdx.x % kKeys);
      const uint32_t target = sharedAddress(ring(threadIdx.x / kWarp) + stage * kStageBytes);
      const auto* cache = static_cast<const uint8_t*>(op_.cache.data);
      Rows::template copyRows<kKeys>(target, cache, row, cachePolicy(true));
      Rows::template copyRows<kKeys>(target + kKeys * Rows::kPitch, cache + op_.blockSize * Rows::kRowBytes, row,
                                     cachePolicy(true));
    }
    commitCopies();
  }

  // Every block works out the new key and value for itself, and one of them also caches them.
  __device__ void prepareHeads(int newestBlock) {
    using Share = HeadShare<kHeadSize>;
    constexpr int kPerWarp = kWarp / Share::kLanes;
    for (int first = threadIdx.x / kWarp * kPerWarp; first < heads_ + 2; first += kWarps * kPerWarp) {
      const int index = first + threadIdx.x % kWarp / Share::kLanes, which = min(index - heads_, 1);
      const int source = which < 0 ? firstHead_ + index : op_.heads + which * op_.kvHeads + kvHead_;
      Share head;
      head.load(op_.qkv.row<bf16>(work_.row) + source * kHeadSize);
      head.transform(op_, which < 0 ? HeadKind::query : which == 0 ? HeadKind::key : HeadKind::value, shared_.tables);
      if (which < 0) {
#pragma unroll
        for (int i = 0; i < Share::kRuns * Share::kRun; i += 2) {
          const float* pair = &head.runs[i / Share::kRun][i % Share::kRun];
          Rows::storeQueryPair(shared_.queries, index, Share::dimensionOf(i / Share::kRun) + i % Share::kRun,
                               packPair(pair[0], pair[1]));
        }
      } else if (index < heads_ + 2) {
        head.store(shared_.newest[which]);
        if (work_.part == 0 && block_ % parameters_.headTiles == 0) {
          const size_t row = keyRowOf(op_, newestBlock, kvHead_, work_.position) + which * op_.blockSize;
          head.store(static_cast<Cached*>(op_.cache.data) + row * kHeadSize);
        }
      }
    }
  }

  __device__ void insertNewest(uint8_t* keyRow) const {
    for (int i = threadIdx.x % kWarp; i < 2 * Rows::kChunks; i += kWarp) {
      reinterpret_cast<uint4*>(keyRow + i / Rows::kChunks * kKeys * Rows::kPitch)[i % Rows::kChunks] =
          reinterpret_cast<const uint4*>(shared_.newest)[i];
    }
    __syncwarp();
  }

  // For each head, merges meanOf(0, head) to meanOf(count - 1, head), four dimensions a thread.
  template <typename MeanOf, typename Write>
  __device__ void merge(int count, MeanOf meanOf, Write write) const {
    for (int index = threadIdx.x * 4; index < heads_ * kHeadSize; index += kThreads * 4) {
      const int head = index / kHeadSize, dimension = index % kHeadSize;
      float largest = kNoScore, total = 0;
      Run<float, 4> sums{};
#pragma unroll 8
      for (int source = 0; source < count; source++) {
        const Mean<kHeadSize>& mean = meanOf(source, head);
        const auto values = loadRun<4>(mean.values + dimension);
        const float newLargest = fmaxf(largest, mean.logWeight);
        const float decay = fastExp2(largest - newLargest), weight = fastExp2(mean.logWeight - newLargest);
        largest = newLargest, total = total * decay + weight;
        for (int i = 0; i < 4; i++) sums[i] = sums[i] * decay + values[i] * weight;
      }
      for (int i = 0; i < 4; i++) sums[i] = __fdividef(sums[i], total);
      write(head, dimension, sums, largest + __log2f(total));
    }
  }

  // The last part of a sequence to arrive merges them all, in a fixed order.
  __device__ void writeOutput() const {
    const auto ofWarp = [&](int warp, int head) -> auto& { return warpMean(warp, head); };
    const auto toOutput = [&](int head, int dimension, Run<float, 4> values, float) {
      for (int i = 0; i < 4; i++) values[i] *= __fdividef(op_.valueScale, op_.outputScale);
      storeRun(op_.output, work_.row, (firstHead_ + head) * kHeadSize + dimension, values);
    };
    if (work_.parts == 1) return merge(kWarps, ofWarp, toOutput);

    merge(kWarps, ofWarp, [&](int head, int dimension, Run<float, 4> values, float logWeight) {
      storeRun(partMean(work_.part, head).values + dimension, values);
      if (dimension == 0) partMean(work_.part, head).logWeight = logWeight;
    });
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      unsigned* arrivals = parameters_.arrivals + work_.firstPart * op_.kvHeads * parameters_.headTiles + block_;
      shared_.mergesParts = atomicInc(arrivals, work_.parts - 1) == work_.parts - 1;
      __threadfence();
    }
    __syncthreads();
    if (shared_.mergesParts)
      merge(work_.parts, [&](int part, int head) -> auto& { return partMean(part, head); }, toOutput);
  }

  const Parameters& parameters_;
  const AttentionOp& op_;
  const AttentionWork work_;
  const int block_;  // among those of the part
  Shared& shared_;
  int kvHead_, firstHead_, heads_, firstKey_;
  int firstPiece_, endPiece_;  // this warp takes every kWarps-th
};

template <int kHeadSize, typename Cached, int kWarps>
__global__ void __maxnreg__(kHeadSize > 128 ? 255 : 168) decode(const __grid_constant__ Parameters parameters) {
  uint8_t* const memory = dynamicSharedMemory();
  using Kernel = Decoder<kHeadSize, Cached, kWarps>;
  letNextKernelStart();
  const int blocksPerPart = parameters.op.kvHeads * parameters.headTiles;
  AttentionWork work = parameters.plan->work()[blockIdx.x / blocksPerPart];
  for (int block = blockIdx.x; block < parameters.plan->decodeCount * blocksPerPart; block += gridDim.x) {
    if (block != blockIdx.x) {
      work = parameters.plan->work()[block / blocksPerPart];
      __syncthreads();
    }
    Kernel(parameters, work, block % blocksPerPart, *reinterpret_cast<typename Kernel::Shared*>(memory)).run();
  }
  if (blockIdx.x < parameters.placeHolders) awaitEarlierKernels();
}

int headTilesOf(const AttentionOp& op) { return ceilDivide(widestGroup(op), kQueryTileRows); }

}  // namespace

int decodeBlocksPerPart(const AttentionOp& op) { return op.kvHeads * headTilesOf(op); }

Launch compileDecode(Context& context, const AttentionOp& op) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> Launch {
    constexpr auto sharedBytes = Decoder<kHeadSize, Cached, kWideWarps>::sharedBytes;
    require(sharedBytes(2) <= context.sharedBytesPerBlock, "this card has too little shared memory for the head size");
    const int deepest = sharedBytes(3) <= std::min(kHalfSharedBytes, context.sharedBytesPerBlock) ? 3 : 2;
    const int blocksPerPart = decodeBlocksPerPart(op);
    const size_t splitParts = DecodeBudget{context.multiprocessors, false, blocksPerPart}.mostSplitParts();
    const Allocation parts = context.scratch(Scratch::attentionParts, splitParts * op.heads * sizeof(Mean<kHeadSize>));
    const Allocation arrivals =
        context.scratch(Scratch::attentionCounters, splitParts * blocksPerPart * sizeof(unsigned));
    const auto wide = context.load(decode<kHeadSize, Cached, kWideWarps>),
               narrow = context.load(decode<kHeadSize, Cached, 1>);
    return [=, &context](const StepShape& shape) {
      const int blocks = shape.decodeCount * blocksPerPart;
      // With many waves of blocks, a third resident block hides more than a third stage.
      const int stages = shape.decodeSpans * blocksPerPart > 6 * context.multiprocessors ? 2 : deepest;
      Grid grid{dim3(blocks), kWideWarps * kWarp, sharedBytes(stages)};
      const bool oneWarp = shape.decodeSpans * blocksPerPart >= 24 * context.multiprocessors;
      if (oneWarp) {
        grid = {dim3(blocks), kWarp, Decoder<kHeadSize, Cached, 1>::sharedBytes(stages)};
      } else if (shape.decodeSpans * blocksPerPart <= context.multiprocessors && grid.sharedBytes <= kHalfSharedBytes) {
        grid = context.oneBlockEach(grid.threads);
      }
      context.launch(oneWarp ? narrow : wide, grid,
                     {op, context.step, context.plan, static_cast<float*>(parts.get()),
                      static_cast<unsigned*>(arrivals.get()), stages, headTilesOf(op), context.multiprocessors});
    };
  });
}

}  // namespace octavo::cuda
