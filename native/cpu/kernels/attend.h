// Online softmax attention for a batch of queries that share a KV head.
//
// Keys come in segments that start at fixed positions, and a masked key adds exactly zero. So a query's result does
// not depend on its batch, on how its prompt was chunked, or on which of its keys came from the prefix cache.
#pragma once

#include "core/ops/attention.h"
#include "cpu/kernels/kv_cache.h"
#include "cpu/kernels/product.h"

namespace octavo::cpu::OCTAVO_ISA {

constexpr int kBatchQueries = 8 * kTileRows;

// Queries are numbered token by token through a sequence's rows, and within a token by head.
struct QueryBatch {
  int sequence, kvHead, first, count;
};

template <typename Math, typename Stored>
class Attender {
 public:
  using Input = typename Math::Input;

  static size_t scratchBytes(const AttentionOp& op) {
    return sizeof(Scratch) + sizeof(float) * kBatchQueries * sumStride(op) +
           sizeof(Stored) * 2 * kSegmentKeys * paddedToLanes(op.headSize);
  }

  // `queries` starts at the batch's first query.
  Attender(const AttentionOp& op, const Step& step, const QueryBatch& batch, const Input* queries, void* scratch)
      : op_(op),
        sequence_(step.sequence(batch.sequence)),
        batch_(batch),
        cache_(op, step.at(sequence_.blocks), batch.kvHead),
        heads_(op.firstHeadOf(batch.kvHead + 1) - op.firstHeadOf(batch.kvHead)),
        width_(paddedToLanes(op.headSize)),
        queries_(queries),
        scratch_(*static_cast<Scratch*>(scratch)),
        sums_(reinterpret_cast<float*>(&scratch_ + 1)),
        spareTiles_(reinterpret_cast<Stored*>(sums_ + kBatchQueries * sumStride(op))) {}

  void run() {
    std::fill_n(scratch_.largest, batch_.count, std::numeric_limits<float>::lowest());
    std::fill_n(scratch_.totals, batch_.count, Floats{});
    std::fill_n(sums_, batch_.count * sumStride(op_), 0.f);
    const Keys all = keysOf(0, batch_.count);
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
    for (int query = 0; query < batch_.count; ++query) finish(query);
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
    float largest[kBatchQueries];
    const Stored* tiles[2][kSegmentTiles];
  };

  static int sumStride(const AttentionOp& op) { return roundUp(op.headSize, kStripRows); }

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

  void score(int query, int count, Keys keys) const {
    Floats scales[kStripPanels];
    std::fill_n(scales, kStripPanels, splat(op_.scale * op_.keyScale * kDecodeGain<Stored>));
    for (int key = keys.begin; key < keys.end; key += kStripRows) {
      const void* panels[kStripPanels];
      for (int panel = 0; panel < kStripPanels; ++panel) {
        panels[panel] = tileAt(Half::keys, std::min(key + panel * kLanes, keys.end - 1));
      }
      multiply<Math, Stored>({.panels = panels,
                              .pieceDepth = width_,
                              .depth = width_,
                              .stepStride = kStepElements,
                              .input = queries_ + query * width_,
                              .inputStride = static_cast<size_t>(width_),
                              .rows = count,
                              .scales = scales,
                              .sums = scratch_.scores[0] + key,
                              .sumStride = kScoreStride});
    }
  }

  // Turns a row of scores into weights, and rescales the query's sums to its new largest score.
  void weigh(int query, int row, Keys keys) const {
    float* scores = scratch_.scores[row];
    const Keys seen = keysOf(query, 1);
    const int begin = seen.begin - segment_, end = seen.end - segment_;
    Floats largestLanes = splat(scratch_.largest[query]);
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      if (key < begin || key + kLanes > end) {
        const Ints visible = (kLaneIndex >= begin - key) & (kLaneIndex < end - key);
        store(scores + key, visible ? load(scores + key) : splat(-kInfinity));
      }
      largestLanes = larger(largestLanes, load(scores + key));
    }
    const float largest = largestLane(largestLanes);
    Floats total = scratch_.totals[query];
    if (largest > scratch_.largest[query]) {
      const Floats shrink = exponential(splat(scratch_.largest[query] - largest));
      float* sums = sums_ + query * sumStride(op_);
      for (int i = 0; i < width_; i += kLanes) store(sums + i, load(sums + i) * shrink);
      total *= shrink;
      scratch_.largest[query] = largest;
    }
    Input* target = scratch_.weights[row];
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      const Floats weights = exponential(load(scores + key) - largest);
      total += weights;
      store(target + key, weights);
    }
    scratch_.totals[query] = total;
  }

  void addValues(int query, int count, Keys keys) const {
    Floats scales[kStripPanels];
    std::fill_n(scales, kStripPanels, splat(op_.valueScale * kDecodeGain<Stored>));
    for (int dimension = 0; dimension < width_; dimension += kStripRows) {
      const void* panels[kSegmentTiles * kStripPanels];
      for (int key = keys.begin, index = 0; key < keys.end; key += kLanes) {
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
                              .sums = sums_ + query * sumStride(op_) + dimension,
                              .sumStride = sumStride(op_),
                              .adds = true});
    }
  }

  void finish(int query) const {
    float* sums = sums_ + query * sumStride(op_);
    divideRow(sums, op_.headSize, sumOfLanes(scratch_.totals[query]));
    const int head = op_.firstHeadOf(batch_.kvHead) + (batch_.first + query) % heads_;
    const int row = sequence_.firstRow + tokenOf(query), column = head * op_.headSize;
    if (op_.gated) applyGates(sums, addressOf(op_.qkv, row, op_.firstGateColumn() + column));
    narrowRow(op_.output.dtype, sums, addressOf(op_.output, row, column), op_.headSize);
  }

  void applyGates(float* sums, const char* gates) const {
    for (int i = 0; i < op_.headSize; i += kLanes) {
      float lanes[kLanes];
      widenRow(op_.qkv.dtype, gates + i * bytesOf(op_.qkv.dtype), lanes, std::min(kLanes, op_.headSize - i));
      store(sums + i, load(sums + i) / (1.f + exponential(-load(lanes))));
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
  float* sums_;
  Stored* spareTiles_;
  int segment_ = 0;  // The position of its first key.
};

}  // namespace octavo::cpu::OCTAVO_ISA
