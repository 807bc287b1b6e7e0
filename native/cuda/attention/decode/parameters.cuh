// What the parts of the decode kernel share.
#pragma once

#include "cuda/attention/heads.cuh"
#include "cuda/attention/kernels.h"
#include "cuda/attention/operands.cuh"

namespace octavo::cuda::decode {

constexpr int kWarps = 4;  // that attend. One more feeds them.
constexpr int kAttenders = kWarps * kWarp;
constexpr int kTileQueries = 8;
constexpr int kBatchKeys = 16 * kWarps;
constexpr int kRoundKeys = 2 * kBatchKeys;  // that share one step of the softmax
constexpr int kMostSlots = 8;

// As many as a block's registers hold the sums of.
constexpr int kMostQueries = 4 * kTileQueries;
OCTAVO_SHARED constexpr int mostQueriesOf(int headSize) { return headSize > 128 ? kMostQueries / 2 : kMostQueries; }

// Divides by a multiplication, while the dividend times the divisor is below 2^31.
struct Divisor {
  int value;
  uint32_t reciprocal;

  explicit Divisor(int value) : value(value), reciprocal((1u << 31) / value + 1) {}
  __device__ int divide(uint32_t dividend) const { return __umulhi(2 * dividend, reciprocal); }
};

struct Parameters {
  AttentionOp op;
  const Step* step;
  const StepPlan* plan;
  float4* parts;  // [part of a split span][block][tile of queries][Mean]
  float* ownMeans;
  unsigned* arrivals;  // [first part of a split span][block]; zero between launches
  unsigned* draws;     // of tasks; zero between launches
  Divisor blocksPerPart, blocksPerKvHead;
  int headsPerBlock;
  float outputFactor;
  int sharedBytes;
  int multiprocessors;
  bool bulkCopies, deterministic;
  bool appended;  // the previous kernel has rotated the queries and cached every key

  __device__ int taskCount() const { return plan->decodeCount * blocksPerPart.value; }
};

// The compiler keeps this in a register, where it would read threadIdx's slow special register again inside loops.
__device__ inline unsigned keptThreadIndex() { return __shfl_sync(kAllLanes, threadIdx.x, threadIdx.x % kWarp); }

// A thread has two neighbouring columns of each tile of queries, as tensor cores leave them.
__device__ inline int queryOf(unsigned thread, int tile, int column) {
  return tile * kTileQueries + thread % 4 * 2 + column;
}

__device__ inline void syncAttenders() { syncThreads(1, kAttenders); }

template <int kSize, typename Element, int kTiles = mostQueriesOf(kSize) / kTileQueries>
struct Shape {
  static constexpr int kHeadSize = kSize;
  using Cached = Element;
  using Math = Operands<Cached>;
  using Row = CacheRow<kHeadSize, Cached>;
  using Queries = QueryRows<kHeadSize, Cached>;
  static constexpr bool kWidened = sizeof(Cached) == 1;

  static constexpr int kMostTiles = kTiles;
  static constexpr int kSlotKeys = Row::kBytes > 128 ? kBatchKeys : kRoundKeys;
  static constexpr int kSlotBytes = kSlotKeys * Row::kBytes;
  // Runs of 16 dimensions that a warp sums. With a small head, the last warps have none.
  static constexpr int kRuns = ceilDivide(kHeadSize / 16, kWarps);
};

// What a block attends for: some heads of one KV head, for each row of a span, over one part of the keys.
// Query q is head q % heads of the span's row q / heads.
struct Task {
  AttentionWork work;
  const int32_t* blocks;
  int block;  // among those of the part
  int kvHead, firstHead, heads;
  int position;  // of the span's first row
  // Keys from here on are those of the step's rows from `firstNewRow` on, which the block works out for itself.
  int cachedKeys, firstNewRow;
  bool caches;      // the span's keys and values
  bool sharesKeys;  // with other blocks
  int firstKey, endKey;
  bool allRun;  // the kernel has no more tasks than are sure to run at once

  __device__ Task(const Parameters& parameters, int index) {
    const AttentionOp& op = parameters.op;
    const int part = parameters.blocksPerPart.divide(index);
    work = parameters.plan->work()[part];
    blocks = parameters.step->at(work.blocks);
    block = index - part * parameters.blocksPerPart.value;
    kvHead = parameters.blocksPerKvHead.divide(block);
    const int earlierHeads = (block - kvHead * parameters.blocksPerKvHead.value) * parameters.headsPerBlock;
    firstHead = op.firstHeadOf(kvHead) + earlierHeads;
    heads = min(parameters.headsPerBlock, op.firstHeadOf(kvHead + 1) - firstHead);
    allRun = parameters.taskCount() <= parameters.multiprocessors;
    caches = work.part == 0 && earlierHeads == 0;
    rowsPerQuery_ = __float2int_rz(0x1p16f * fastReciprocal(heads)) + 2;

    const Sequence& sequence = parameters.step->sequence(work.sequence);
    position = sequence.positionOf(work.row);
    cachedKeys = parameters.appended ? lastKey() + 1 : sequence.position, firstNewRow = sequence.firstRow;
    sharesKeys = parameters.blocksPerKvHead.value > 1 || sequence.rowCount > work.rowCount;

    firstKey = max(work.sharedKeys, op.firstKeySeenFrom(position) & -kRoundKeys), endKey = lastKey() + 1;
    if (work.parts == 1) return;
    if (parameters.deterministic) {
      firstKey = max(firstKey, segmentStart(work.part)), endKey = min(endKey, segmentStart(work.part + 1));
    } else {
      const int batches = ceilDivide(endKey - firstKey, kBatchKeys);
      endKey = min(endKey, firstKey + batches * (work.part + 1) / work.parts * kBatchKeys);
      firstKey += batches * work.part / work.parts * kBatchKeys;
    }
  }

  __device__ int lastKey() const { return position + work.rowCount - 1; }
  __device__ int newRows() const { return lastKey() + 1 - cachedKeys; }
  __device__ int queries() const { return work.rowCount * heads; }
  __device__ int tiles() const { return ceilDivide(queries(), kTileQueries); }
  __device__ int rowOf(int query) const { return query * rowsPerQuery_ >> 16; }
  __device__ int headOf(int query) const { return firstHead + query - rowOf(query) * heads; }

 private:
  int rowsPerQuery_;  // in fixed point
};

constexpr int kNoRow = -1;

struct Control {
  float largest[kMostQueries][kWarps];     // of a round's scores
  alignas(16) int2 outputs[kMostQueries];  // each query's row, or kNoRow, and its head's first column
  Barrier full[kMostSlots], empty[kMostSlots], posted, taken;
  Task tasks[2];
  uint32_t newCacheRows[kGraphSequenceRows];
  int laterArrivals;
  bool finished;
};

// Offsets in shared memory, which starts with the Control. The ring gets what the step's longest sequence leaves.
template <typename S>
struct Layout {
  static constexpr int queries = roundUp<int>(sizeof(Control), kChunkBytes);
  int newRows;  // [row][key or value], as the cache holds them
  int weights;  // [tile][key][query]. Until the heads are prepared, their tables are here.
  int ring;

  OCTAVO_SHARED Layout(int rows, int headsPerBlock) {
    const int queryCount = min(rows * headsPerBlock, mostQueriesOf(S::kHeadSize)),
              newCount = min(rows, kGraphSequenceRows);
    const int tableBytes = sizeof(NormWeights<S::kHeadSize>) + newCount * sizeof(Rotation<S::kHeadSize>);
    newRows = roundUp(queries + queryCount * S::Queries::kPitch, 128);
    weights = newRows + newCount * 2 * S::Row::kBytes;
    ring = roundUp(weights + max(tableBytes, ceilDivide(queryCount, kTileQueries) * kRoundKeys * kChunkBytes), 128);
  }
};

}  // namespace octavo::cuda::decode
