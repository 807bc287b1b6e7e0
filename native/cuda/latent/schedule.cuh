// How the absorbed form shares its keys among blocks. It is worked out on the device, where the true positions are.
//
// An item is as many rows of one sequence as fill a block's queries. The items' tiles of keys are laid end to end and
// cut into equal partitions, so lengths may differ as they like. Strands are not cut, and go whole to one. A partition
// has a block for each group of heads: they read the same keys at the same time, and share them through L2.
#pragma once

#include <algorithm>

#include "cuda/latent/kernels.h"
#include "cuda/ptx.cuh"

namespace octavo::cuda::latent {

struct Schedule : Absorbed {
  int headGroups, itemRows, partitions;
  bool bulkCopies;

  Schedule(const Context& context, const Absorbed& pass, int queries, int blocks)
      : Absorbed(pass),
        headGroups(ceilDivide(op.heads, queries)),
        itemRows(std::max(1, queries / op.heads)),
        partitions(std::max(1, blocks / headGroups)),
        bulkCopies(context.hopper) {}

  __device__ int partition() const { return blockIdx.x / headGroups; }
};

// What comes with each tile of keys.
struct TileNote {
  int row, rows;  // of the item; no rows means that no tile follows
  int lastSeen;   // the last key that the first row sees, counted from the tile's start
  int tilesLeft;  // of this block's piece of the item, after this one
  int spills;  // for the item's first piece, how many follow. For the others it is negative: minus the strand, if any.
};

// One of a block's queries. Those past the item's end repeat its first.
template <int kQueries>
struct Query {
  int rowInItem, head;
  bool live;

  __device__ Query(const Schedule& schedule, const TileNote& note, int index) {
    const int firstHead = blockIdx.x % schedule.headGroups * kQueries;
    const int heads = min(kQueries, schedule.op.heads - firstHead);
    live = index < note.rows * heads;
    rowInItem = live ? index / heads : 0, head = firstHead + (live ? index % heads : 0);
  }

  __device__ const bf16* absorbed(const Schedule& schedule, const TileNote& note) const {
    return schedule.queries + schedule.indexOf(note.row + rowInItem, head) * kLatentSize;
  }
  __device__ const bf16* rotated(const Schedule& schedule, const TileNote& note) const {
    return schedule.op.queries.row<bf16>(note.row + rowInItem) + head * kQuerySize + kKeySize;
  }

  // Where the piece's mean goes, or null. With `describes`, this also fills in all but its values.
  __device__ Mean* mean(const Schedule& schedule, const TileNote& note, float logWeight, bool describes) const {
    if (!live) return nullptr;
    const int own = schedule.indexOf(note.row + rowInItem, head);
    const int spill = schedule.strands
                          ? own * (kStrands - 1) + max(0, -note.spills) - 1
                          : schedule.partition() * schedule.spillStride + rowInItem * schedule.op.heads + head;
    Mean* mean = note.spills < 0 ? schedule.spills + spill : schedule.means + own;
    if (describes)
      mean->logWeight = logWeight, mean->spills = note.spills, mean->firstSpill = spill + schedule.spillStride;
    return mean;
  }
};

// A block's ring of tiles, and the warp that fills it. It lives in shared memory.
template <int kKeys, int kStages, typename Cached>
class KeyRing {
  using Group = TokenGroup<Cached>;

 public:
  static constexpr int kGroups = kKeys / kGroupTokens;

  Barrier landed[kStages], empty[kStages];
  TileNote notes[kStages];

  // The whole block must call. Each of `readers` warps arrives at `empty`.
  __device__ void start(const Schedule& schedule, int readers) {
    if (threadIdx.x < kStages) {
      landed[threadIdx.x].initialize(schedule.bulkCopies ? 1 : kWarp + 1);
      empty[threadIdx.x].initialize(readers);
    }
    const int end = schedule.liveEnd(), each = ceilDivide<int>(schedule.endRow - schedule.firstRow, blockDim.x);
    int row = schedule.firstRow + threadIdx.x * each, own = 0;
    for (int at = row; at < min(row + each, end); at++) own += Item(schedule, at, end).cost();
    const auto [before, total] = scan(own);
    const int length = max(kShortestPartition, ceilDivide(total, schedule.partitions));
    int start = before - schedule.partition() * length;
    if (threadIdx.x == 0) length_ = length;
    if (threadIdx.x == 0 && start + total <= 0) row_ = end;
    if (start <= 0 && start + own > 0) {
      for (int cost; start + (cost = Item(schedule, row, end).cost()) <= 0; row++) start += cost;
      row_ = row, start_ = start;
    }
    __syncthreads();
  }

  // One warp calls. Group g of stage s goes to `tiles + (s · kGroups + g) · kGroupPitch`.
  template <int kGroupPitch>
  __device__ void fill(const Schedule& schedule, uint32_t tiles) {
    const int lane = threadIdx.x % kWarp;
    RingCursor cursor;
    for (int row = row_, start = start_; row < schedule.liveEnd() && start < length_;) {
      const Item item(schedule, row, schedule.liveEnd());
      const int pieces = schedule.strands ? item.strands() : 1;
#pragma unroll 1
      for (int index = 0; index < pieces; index++) {
        auto [tile, tilesLeft, spills] = schedule.strands ? strandOf(item, start, index) : cutOf(item, start);
        for (; tilesLeft-- > 0; cursor.advance(kStages)) {
          // Groups past the last repeat it, so that every value is finite.
          const int key = min(tile * kKeys + lane % kGroups * kGroupTokens, item.position + item.rows - 1);
          const uint8_t* source = Group::find(schedule.op, schedule.step->at(item.blocks), key);
          if ((tile + 1) * kKeys > item.cachedKeys) awaitEarlierKernels();
          empty[cursor.stage].wait(cursor.parity ^ 1);
          if (lane == 0) notes[cursor.stage] = {row, item.rows, item.position - tile * kKeys, tilesLeft, spills};
          copy<kGroupPitch>(schedule, tiles + cursor.stage * kGroups * kGroupPitch, source, landed[cursor.stage]);
          if (++tile % kStripeTiles == 0 && schedule.strands) tile += (kStrands - 1) * kStripeTiles;
        }
      }
      row += item.rows, start += item.cost();
    }
    if (schedule.bulkCopies) prefetchValueExpansion(schedule.op);
    empty[cursor.stage].wait(cursor.parity ^ 1);
    if (lane == 0) notes[cursor.stage].rows = 0, landed[cursor.stage].arrive();
    if (!schedule.bulkCopies) landed[cursor.stage].arrive(), awaitAllCopies();
  }

 private:
  // In tiles. Loading an item's queries and storing its means costs about one.
  static constexpr int kItemCost = 1, kShortestPartition = 64 / kKeys, kStripeTiles = kStripeKeys / kKeys;
  static_assert(kStripeKeys % kKeys == 0);

  // The item that starts at `row`. It has no tiles if the row is inside an item, or its sequence is expanded.
  struct Item {
    int rows, tiles, position, cachedKeys, blocks;

    __device__ Item(const Schedule& schedule, int row, int end) {
      const Sequence& sequence = schedule.step->sequenceOfRow(row);
      const bool expanded = schedule.rule.expands(sequence);
      const bool starts = (row - max(sequence.firstRow, schedule.firstRow)) % schedule.itemRows == 0;
      rows = min(end, sequence.firstRow + sequence.rowCount) - row;
      if (!expanded) rows = min(rows, schedule.itemRows);
      position = sequence.positionOf(row), cachedKeys = sequence.position, blocks = sequence.blocks;
      tiles = starts && !expanded ? ceilDivide(position + rows, kKeys) : 0;
    }

    __device__ int cost() const { return tiles > 0 ? tiles + kItemCost : 0; }
    __device__ int strands() const { return min(kStrands, ceilDivide(tiles, kStripeTiles)); }
  };

  // What this partition has of an item that begins at `start`.
  struct Piece {
    int firstTile, tiles, spills;
  };

  __device__ Piece cutOf(const Item& item, int start) const {
    const int first = max(0, -start), end = min(item.tiles, length_ - start);
    return {first, end - first, start < 0 ? -1 : end == item.tiles ? 0 : (start + item.tiles - 1) / length_};
  }

  __device__ Piece strandOf(const Item& item, int start, int strand) const {
    constexpr int kLapTiles = kStrands * kStripeTiles;
    const int first = strand * kStripeTiles, place = start + item.tiles * strand / item.strands();
    const int tiles = item.tiles / kLapTiles * kStripeTiles + min(max(item.tiles % kLapTiles - first, 0), kStripeTiles);
    return {first, place >= 0 && place < length_ ? tiles : 0, strand > 0 ? -strand : item.strands() - 1};
  }

  // The sum over earlier threads, and over all.
  __device__ int2 scan(int own) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    int inclusive = own;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, inclusive, distance);
      if (lane >= distance) inclusive += earlier;
    }
    if (lane == kWarp - 1) warpTotals_[warp] = inclusive;
    __syncthreads();
    const int ofWarp = lane < blockDim.x / kWarp ? warpTotals_[lane] : 0;
    return {inclusive - own + __reduce_add_sync(kAllLanes, lane < warp ? ofWarp : 0),
            __reduce_add_sync(kAllLanes, ofWarp)};
  }

  // For the next kernel, which may find no room to start until this one ends.
  __device__ static void prefetchValueExpansion(const LatentAttentionOp& op) {
    constexpr int kPieceBytes = 4096, kPieces = kValueSize * kLatentSize * sizeof(bf16) / kPieceBytes;
    for (int piece = blockIdx.x + threadIdx.x % kWarp * gridDim.x; piece < op.heads * kPieces;
         piece += kWarp * gridDim.x) {
      const auto* values =
          static_cast<const bf16*>(op.expansion.data) + (piece / kPieces * kExpandedSize + kKeySize) * kLatentSize;
      HOPPER_ASM(
          "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(values + piece % kPieces * kPieceBytes / sizeof(bf16)),
          "n"(kPieceBytes));
    }
  }

  // Lane g passes group g.
  template <int kGroupPitch>
  __device__ static void copy(const Schedule& schedule, uint32_t target, const uint8_t* source, Barrier& barrier) {
    const int lane = threadIdx.x % kWarp;
    if (schedule.bulkCopies) {
      if (lane == 0) barrier.arriveExpecting(kGroups * Group::kBytes);
      __syncwarp();
      const uint64_t policy =
          cachePolicy(schedule.headGroups == 1 && schedule.step->tokens == schedule.step->sequences);
      if (lane < kGroups) copyBulk(target + lane * kGroupPitch, source, Group::kBytes, barrier, policy);
      return;
    }
#pragma unroll 1
    for (int group = 0; group < kGroups; group++) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(__shfl_sync(kAllLanes, uintptr_t(source), group));
#pragma unroll 3
      for (int at = lane * kChunkBytes; at < Group::kBytes; at += kWarp * kChunkBytes) {
        copyOrZero(target + group * kGroupPitch + at, bytes + at);
      }
    }
    barrier.arriveWhenCopiesLand();
    if (lane == 0) barrier.arrive();
  }

  int warpTotals_[kWarp];
  // The first item that reaches into the partition, and where it starts, counted from the partition's start.
  int row_, start_;
  int length_;
};

}  // namespace octavo::cuda::latent
