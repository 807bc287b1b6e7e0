// Attention for sequences with one new token, whose cost is reading the cache.
//
// A block takes up to 16 query heads of one KV head, over one part of the keys. Its warps take turns at pieces of
// those keys, each through its own ring, which it fills before the previous kernel ends.
#include "cuda/attention/flash.cuh"
#include "cuda/attention/kernels.h"

namespace octavo::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

struct Parameters {
  AttentionOp op;
  const Step* step;
  const StepPlan* plan;
  float* parts;        // [part of a split sequence][head][Mean]
  unsigned* arrivals;  // [first part of a split sequence][block]; zero between launches
  int stages;          // 2 or 3
  int headTiles;       // blocks for each KV head
};

// A weighted mean of values, with the base-2 logarithm of its weight, so that means can be merged.
template <int kHeadSize>
struct alignas(16) Mean {
  float values[kHeadSize];
  float logWeight;
};

template <int kHeadSize, typename Cached>
class Decoder {
  using Rows = HeadRows<kHeadSize, Cached>;

 public:
  static constexpr int kKeys = Rows::kRowBytes > 128 ? 16 : 32;
  static constexpr int kStageBytes = 2 * kKeys * Rows::kPitch;
  static_assert(2 * kStageBytes >= kQueryTileRows * sizeof(Mean<kHeadSize>), "a ring also holds its warp's result");

  // Followed by the rings.
  struct alignas(16) Shared {
    uint8_t queries[kQueryTileRows * Rows::kQueryPitch];
    Cached newest[2][kHeadSize];  // key and value
    HeadTables<kHeadSize> tables;
    bool mergesParts;
  };

  __device__ Decoder(const Parameters& parameters, const AttentionWork& work, Shared& shared)
      : parameters_(parameters), op_(parameters.op), work_(work), shared_(shared) {
    kvHead_ = blockIdx.x / parameters.headTiles;
    firstHead_ = op_.firstHeadOf(kvHead_) + blockIdx.x % parameters.headTiles * kQueryTileRows;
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
      Rows::template copyRows<kKeys>(target, cache, row);
      Rows::template copyRows<kKeys>(target + kKeys * Rows::kPitch, cache + op_.blockSize * Rows::kRowBytes, row);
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
        if (work_.part == 0 && blockIdx.x % parameters_.headTiles == 0) {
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
      unsigned* arrivals = parameters_.arrivals + work_.firstPart * gridDim.x + blockIdx.x;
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
  Shared& shared_;
  int kvHead_, firstHead_, heads_, firstKey_;
  int firstPiece_, endPiece_;  // this warp takes every kWarps-th
};

template <int kHeadSize, typename Cached>
__global__ void __launch_bounds__(kThreads, kHeadSize > 128 ? 1 : 3)
    decode(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(16) uint8_t memory[];
  using Kernel = Decoder<kHeadSize, Cached>;
  letNextKernelStart();
  const AttentionWork work = parameters.plan->work()[blockIdx.y];
  if (blockIdx.y >= parameters.plan->decodeCount) return;
  Kernel(parameters, work, *reinterpret_cast<typename Kernel::Shared*>(memory)).run();
}

int headTilesOf(const AttentionOp& op) { return ceilDivide(widestGroup(op), kQueryTileRows); }

}  // namespace

int targetDecodeParts(const Context& context, const AttentionOp& op) {
  return std::max(1, context.residentDecodeBlocks() / (op.kvHeads * headTilesOf(op)));
}

Launch compileDecode(Context& context, const AttentionOp& op) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> Launch {
    using Kernel = Decoder<kHeadSize, Cached>;
    const auto sharedBytes = [](int stages) {
      return sizeof(typename Kernel::Shared) + kWarps * stages * Kernel::kStageBytes;
    };
    require(sharedBytes(2) <= context.sharedBytesPerBlock, "this card has too little shared memory for the head size");
    const int deepest = sharedBytes(3) <= std::min(kHalfSharedBytes, context.sharedBytesPerBlock) ? 3 : 2;
    const int blocksPerPart = op.kvHeads * headTilesOf(op);
    // A sequence is split only if each of its parts is at least three quarters of the target size.
    const size_t splitParts = 2 * targetDecodeParts(context, op);
    const Allocation parts = context.scratch(Scratch::attentionParts, splitParts * op.heads * sizeof(Mean<kHeadSize>));
    const Allocation arrivals =
        context.scratch(Scratch::attentionCounters, splitParts * blocksPerPart * sizeof(unsigned));
    const auto kernel = context.load(decode<kHeadSize, Cached>);
    return [=, &context](const StepShape& shape) {
      // With several waves of blocks, a third resident block hides more than a third stage.
      const int stages = shape.decodeCount * blocksPerPart > 4 * context.residentDecodeBlocks() ? 2 : deepest;
      context.launch(kernel, {dim3(blocksPerPart, shape.decodeCount), kThreads, sharedBytes(stages)},
                     {op, context.step, context.plan, static_cast<float*>(parts.get()),
                      static_cast<unsigned*>(arrivals.get()), stages, headTilesOf(op)});
    };
  });
}

}  // namespace octavo::cuda
