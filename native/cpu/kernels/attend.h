// Online softmax attention for a batch of queries that share a KV head, over one part of its keys.
//
// Keys come in segments that start at fixed positions, and a masked key adds exactly zero. So a query's result does
// not depend on its batch, on how its prompt was chunked, or on which of its keys came from the prefix cache.
#pragma once

#include "core/ops/attention.h"
#include "cpu/kernels/key_parts.h"
#include "cpu/kernels/kv_cache.h"
#include "cpu/kernels/product.h"

namespace octavo::cpu::OCTAVO_ISA {

constexpr int kBatchQueries = 8 * kTileRows;

template <typename Math, typename Stored>
class Attender {
 public:
  using Input = typename Math::Input;

  static size_t scratchBytes(const AttentionOp& op) {
    return sizeof(Scratch) + sizeof(Stored) * 2 * kSegmentKeys * paddedToLanes(op.headSize);
  }

  // `queries` starts at the batch's first query.
  Attender(const AttentionOp& op, const Step& step, const QueryBatch& batch, const Input* queries, Partials partials,
           void* scratch)
      : op_(op),
        sequence_(step.sequence(batch.sequence)),
        batch_(batch),
        cache_(op, step.at(sequence_.blocks), batch.kvHead),
        heads_(op.firstHeadOf(batch.kvHead + 1) - op.firstHeadOf(batch.kvHead)),
        width_(paddedToLanes(op.headSize)),
        queries_(queries),
        scratch_(*static_cast<Scratch*>(scratch)),
        partials_(partials),
        spareTiles_(reinterpret_cast<Stored*>(&scratch_ + 1)) {}

  void run(int start) {
    std::fill_n(scratch_.totals, batch_.count, Floats{});
    const Keys all{std::max(batch_.firstKey, start), std::min(batch_.endKey, start + kPartKeys)};
    for (segment_ = all.begin / kSegmentKeys * kSegmentKeys; segment_ < all.end; segment_ += kSegmentKeys) {
      findTiles(tilesInSegment(all), all.end);
      for (int query = 0; query < batch_.count; query += kTileRows) {
        const int count = std::min(kTileRows, batch_.count - query);
        const Keys keys = tilesInSegment(keysOf(query, count));
        if (keys.begin >= keys.end) continue;
        score(query, count, keys);
        for (int row = 0; row < count; ++row) weigh(query + row, row, keys);
        addValues(query, count, keys);
      }
    }
    for (int query = 0; query < batch_.count; ++query) partials_.total(query) = sumOfLanes(scratch_.totals[query]);
  }

 private:
  static constexpr int kSegmentKeys = 256;
  static constexpr int kSegmentTiles = kSegmentKeys / kLanes;
  // A strip of scores may run past the last key.
  static constexpr int kScoreStride = kSegmentKeys + kStripRows;

  struct Keys {
    int begin, end;
  };

  struct Scratch {
    Floats totals[kBatchQueries];  // Of the weights so far, lane by lane.
    float scores[kTileRows][kScoreStride];
    Input weights[kTileRows][kScoreStride];
    const Stored* tiles[2][kSegmentTiles];
  };

  static int tileBytes(int dimensions) { return dimensions * kLanes * sizeof(Stored); }

  int tokenOf(int query) const { return (batch_.first + query) / heads_; }

  // The positions that any of these queries sees.
  Keys keysOf(int query, int count) const {
    return {op_.firstKeySeenFrom(sequence_.position + tokenOf(query)),
            sequence_.position + tokenOf(query + count - 1) + 1};
  }

  // Counted from the start of the segment, and beginning on a tile.
  Keys tilesInSegment(Keys keys) const {
    return {std::max(keys.begin - segment_, 0) / kLanes * kLanes, std::min(keys.end - segment_, kSegmentKeys)};
  }

  const Stored*& tileAt(Half half, int key) const { return scratch_.tiles[static_cast<int>(half)][key / kLanes]; }

  void findTiles(Keys keys, int end) const {
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      for (const Half half : {Half::keys, Half::values}) {
        Stored* spare = spareTiles_ + (static_cast<int>(half) * kSegmentKeys + key) * width_;
        tileAt(half, key) = cache_.tile(half, segment_ + key, end, spare);
      }
    }
  }

  // The first queries to read a segment's keys fetch its values meanwhile: a tile for each piece of the head.
  void score(int query, int count, Keys keys) const {
    Floats scales[kStripPanels];
    std::fill_n(scales, kStripPanels, splat(op_.scale * op_.keyScale * kDecodeGain<Stored>));
    const int pieceDepth = roundUp(width_ / kStripPanels, kStepDepth);
    for (int key = keys.begin; key < keys.end; key += kStripRows) {
      const void *panels[kStripPanels * kStripPanels], *ahead[kStripPanels];
      for (int panel = 0; panel < kStripPanels; ++panel) {
        const int first = std::min(key + panel * kLanes, keys.end - 1);
        ahead[panel] = tileAt(Half::values, first);
        for (int piece = 0; piece < kStripPanels; ++piece) {
          panels[piece * kStripPanels + panel] = tileAt(Half::keys, first) + piece * pieceDepth * kLanes;
        }
      }
      multiply<Math, Stored>({.panels = panels,
                              .pieceDepth = pieceDepth,
                              .depth = width_,
                              .stepStride = kStepElements,
                              .input = queries_ + query * width_,
                              .inputStride = static_cast<size_t>(width_),
                              .rows = count,
                              .scales = scales,
                              .sums = scratch_.scores[0] + key,
                              .sumStride = kScoreStride,
                              .ahead = ahead,
                              .aheadBytes = query == 0 ? tileBytes(width_) : 0});
    }
  }

  // Turns a row of scores into weights, and rescales the query's sums to its new largest score.
  void weigh(int query, int row, Keys keys) const {
    float* scores = scratch_.scores[row];
    const Keys seen = keysOf(query, 1);
    const int begin = seen.begin - segment_, end = seen.end - segment_;
    Floats largestLanes = splat(partials_.largest(query));
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      if (key < begin || key + kLanes > end) {
        const Ints visible = (kLaneIndex >= begin - key) & (kLaneIndex < end - key);
        store(scores + key, visible ? load(scores + key) : splat(-kInfinity));
      }
      largestLanes = larger(largestLanes, load(scores + key));
    }
    const float largest = largestLane(largestLanes);
    Floats total = scratch_.totals[query];
    if (largest > partials_.largest(query)) {
      const Floats shrink = exponential(splat(partials_.largest(query) - largest));
      float* sums = partials_.sums(query);
      for (int i = 0; i < width_; i += kLanes) store(sums + i, load(sums + i) * shrink);
      total *= shrink;
      partials_.largest(query) = largest;
    }
    Input* target = scratch_.weights[row];
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      const Floats weights = exponential(load(scores + key) - largest);
      total += weights;
      store(target + key, weights);
    }
    scratch_.totals[query] = total;
  }

  // The last queries to read the values fetch the next segment's keys meanwhile.
  void addValues(int query, int count, Keys keys) const {
    Floats scales[kStripPanels];
    std::fill_n(scales, kStripPanels, splat(op_.valueScale * kDecodeGain<Stored>));
    const bool fetches = query + count == batch_.count && segment_ + kSegmentKeys < batch_.endKey;
    for (int dimension = 0; dimension < width_; dimension += kStripRows) {
      const void *panels[kSegmentTiles * kStripPanels], *ahead[kSegmentTiles];
      for (int key = keys.begin, index = 0; key < keys.end; key += kLanes) {
        const int next = std::min(segment_ + kSegmentKeys + key, batch_.endKey - 1) / kLanes * kLanes;
        if (fetches) ahead[index / kStripPanels] = cache_.address(Half::keys, next) + dimension * kLanes;
        for (int panel = 0; panel < kStripPanels; ++panel) {
          panels[index++] =
              tileAt(Half::values, key) + std::min(dimension + panel * kLanes, width_ - kLanes) * kStepDepth;
        }
      }
      multiply<Math, Stored>({.panels = panels,
                              .pieceDepth = kLanes,
                              .depth = roundUp(keys.end - keys.begin, kStepDepth),
                              .stepStride = width_ * kStepDepth,
                              .input = scratch_.weights[0] + keys.begin,
                              .inputStride = kScoreStride,
                              .rows = count,
                              .scales = scales,
                              .sums = partials_.sums(query) + dimension,
                              .sumStride = partials_.stride(),
                              .adds = true,
                              .ahead = ahead,
                              .aheadBytes = fetches ? tileBytes(kStripRows) : 0});
    }
  }

  const AttentionOp& op_;
  const Sequence& sequence_;
  const QueryBatch batch_;
  const KvHead<Stored> cache_;
  const int heads_;  // That read this KV head.
  const int width_;
  const Input* queries_;
  Scratch& scratch_;
  const Partials partials_;
  Stored* spareTiles_;
  int segment_ = 0;  // The position of its first key.
};

}  // namespace octavo::cpu::OCTAVO_ISA
