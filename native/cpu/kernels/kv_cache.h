// One KV head's part of the paged cache, for one sequence.
//
// Attention reads tiles of kLanes tokens. A key tile is a panel with a token in each lane. A value tile has a panel
// for every kLanes dimensions, with the tokens as its depth, and these panels take turns step by step. Blocks hold
// such tiles where the block and head sizes allow. Otherwise they hold plain rows, which are copied into tiles.
#pragma once

#include <bit>

#include "core/ops/attention.h"
#include "core/step.h"
#include "cpu/kernels/layout.h"
#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_ISA {

enum class Half { keys, values };

template <typename Stored>
class KvHead {
 public:
  KvHead(const AttentionOp& op, const int32_t* blocks, int kvHead)
      : op_(op),
        blocks_(blocks),
        kvHead_(kvHead),
        blockShift_(std::countr_zero(static_cast<unsigned>(op.blockSize))),
        width_(paddedToLanes(op.headSize)),
        tiled_(op.blockSize % kLanes == 0 && op.headSize == width_) {}

  void write(Half half, int position, const Stored* row) const {
    if (tiled_) {
      putInTile(half, address(half, position / kLanes * kLanes), position % kLanes, row);
    } else {
      std::copy_n(row, op_.headSize, address(half, position));
    }
  }

  // The tile that starts at `position`, in the cache or in `spare`. The cache may hold NaN from `end` on. That is
  // harmless in a key, whose score is masked, but a value is only multiplied by zero, so the last step is cleared.
  const Stored* tile(Half half, int position, int end, Stored* spare) const {
    const int tokens = std::min(kLanes, end - position);
    if (!tiled_) {
      std::fill_n(spare, kLanes * width_, Stored{});
      for (int token = 0; token < tokens; ++token) putInTile(half, spare, token, address(half, position + token));
      return spare;
    }
    if (half == Half::keys || tokens % kStepDepth == 0) return address(half, position);
    const int depth = roundUp(tokens, kStepDepth);
    std::copy_n(address(half, position), depth * width_, spare);
    for (int token = tokens; token < depth; ++token) {
      forEachValue(spare, token, [](int, Stored& element) { element = {}; });
    }
    return spare;
  }

  Stored* address(Half half, int position) const {
    const size_t firstRow = static_cast<size_t>(2 * kvHead_ + static_cast<int>(half)) << blockShift_;
    return op_.cache.row<Stored>(blocks_[position >> blockShift_]) +
           (firstRow + (position & (op_.blockSize - 1))) * op_.headSize;
  }

 private:
  template <typename Visit>
  void forEachValue(Stored* tile, int token, Visit visit) const {
    Stored* step = tile + token / kStepDepth * kStepDepth * width_ + indexInStep<Stored>(0, token % kStepDepth);
    const int headSize = op_.headSize;
    for (int first = 0; first < headSize; first += kLanes, step += kStepElements) {
      for (int lane = 0; lane < std::min(kLanes, headSize - first); ++lane) {
        visit(first + lane, step[indexInStep<Stored>(lane, 0)]);
      }
    }
  }

  void putInTile(Half half, Stored* tile, int token, const Stored* row) const {
    const auto put = [row](int dimension, Stored& element) { element = row[dimension]; };
    if (half == Half::keys) {
      forEachInLane(tile, kStepElements, token, 0, op_.headSize, put);
    } else {
      forEachValue(tile, token, put);
    }
  }

  const AttentionOp& op_;
  const int32_t* blocks_;
  int kvHead_;
  int blockShift_;
  int width_;
  bool tiled_;
};

}  // namespace octavo::cpu::OCTAVO_ISA
