// What one block of a prefill kernel attends for: up to kPrefillQueries queries of one KV head, over one part of the
// keys.
//
// A sequence's queries are its rows times the heads of the group, so that all of them share each load of keys.
#pragma once

#include "cuda/attention/heads.cuh"
#include "cuda/attention/kernels.h"
#include "cuda/attention/row_writer.cuh"

namespace octavo::cuda {

class QueryBlock {
 public:
  int queries;  // none if there is nothing to do
  int firstKey, endKey;
  int parts;    // a window may leave fewer than the plan has
  bool shared;  // as in PrefillWork

  QueryBlock() = default;

  __device__ QueryBlock(const Prefill& prefill, int workIndex, int kvHead) : kvHead_(kvHead) {
    const AttentionOp& op = prefill.op;
    const PrefillWork work = prefill.work[workIndex];
    firstHead_ = op.firstHeadOf(kvHead), heads_ = op.firstHeadOf(kvHead + 1) - firstHead_;
    queries = max(0, min(kPrefillQueries, work.rowCount * heads_ - work.firstQuery));
    if (queries == 0) return;
    const int earlierRows = work.firstQuery / heads_;
    row_ = work.row + earlierRows, position_ = work.position + earlierRows, blocks_ = work.blocks;
    earlierHeads_ = work.firstQuery - earlierRows * heads_, rowsPerQuery_ = (1 << 16) / heads_ + 1;
    shared = work.shared;
    lastPosition_ = shared ? work.position - 1 : positionOf(queries - 1),
    firstCommonKey_ = op.firstKeySeenFrom(lastPosition_);

    const int firstTile = op.firstKeySeenFrom(position_) / kPrefillKeys;
    const int tiles = lastPosition_ / kPrefillKeys + 1 - firstTile;
    parts = min(work.parts, tiles);
    firstKey = (firstTile + tiles * work.part / parts) * kPrefillKeys;
    endKey = min(lastPosition_ + 1, (firstTile + tiles * (work.part + 1) / parts) * kPrefillKeys);
    slot_ = work.firstPart == kUnmerged ? kUnmerged : (work.firstPart + work.part) * op.kvHeads + kvHead;
    if (work.part >= parts) endKey = firstKey;
  }

  __device__ bool empty() const { return queries == 0 || firstKey == endKey; }

  // Keys past the last repeat it: the mask hides them, but would not hide an unwritten NaN among the values.
  __device__ uint32_t cacheRowOf(const Prefill& prefill, int key) const {
    return keyRowOf(prefill.op, prefill.step->at(blocks_), kvHead_, min(key, lastPosition_));
  }

  // Queries past the end repeat the last one.
  __device__ int rowOf(int query) const { return row_ + tokenOf(min(query, queries - 1)); }
  __device__ int columnOf(const AttentionOp& op, int query) const {
    query = min(query, queries - 1);
    return (firstHead_ + earlierHeads_ + query - tokenOf(query) * heads_) * op.headSize;
  }
  __device__ const bf16* source(const AttentionOp& op, int query) const {
    return op.qkv.row<bf16>(rowOf(query)) + columnOf(op, query);
  }

  // With `laterParts`, that of a later part of the same queries.
  __device__ float* partOf(const Prefill& prefill, int query, int laterParts = 0) const {
    const int slot = slot_ + laterParts * prefill.op.kvHeads;
    return prefill.parts + (slot * kPrefillQueries + query) * partFloatsOf(prefill.op.headSize);
  }

  __device__ bool hidesSome(int key, int keys) const { return key + keys > position_ + 1 || key < firstCommonKey_; }

  // For a warp whose softmax starts at `firstQuery`.
  __device__ void mask(const Prefill& prefill, auto& softmax, int firstQuery, int key) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int position = positionOf(firstQuery + laneRow(half));
      softmax.mask(half, prefill.op.firstKeySeenFrom(position) - key, position - key);
    }
  }

  __device__ void write(const Prefill& prefill, auto& softmax, const RowTotals& totals, int firstQuery,
                        RowWriter& writer) const {
    const AttentionOp& op = prefill.op;
    const int rows = queries - firstQuery;
    if (slot_ != kUnmerged) {
      writer.write(softmax, totals, prefill.outputFactor, rows,
                   [&](int row) { return partOf(prefill, firstQuery + row); });
      const int half = threadIdx.x % 2;
      partOf(prefill, firstQuery + laneRow(half))[op.headSize] = half ? totals[1].logWeight : totals[0].logWeight;
      return;
    }
    if (op.gated) applyGates(op, softmax, firstQuery);
    const auto writeAs = [&](auto* output) {
      writer.write(softmax, totals, prefill.outputFactor, rows, [&](int row) {
        return output + size_t(rowOf(firstQuery + row)) * op.output.stride + columnOf(op, firstQuery + row);
      });
    };
    op.output.dtype == DType::f8 ? writeAs(op.output.row<f8>(0)) : writeAs(op.output.row<bf16>(0));
  }

 private:
  __device__ void applyGates(const AttentionOp& op, auto& softmax, int firstQuery) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const bf16* gates = source(op, firstQuery + laneRow(half)) + op.firstGateColumn();
      softmax.forEachPair(half, [&](int dimension, float& low, float& high) {
        const float2 pair = unpackPair(*reinterpret_cast<const uint32_t*>(gates + dimension));
        low *= gateFactor(pair.x), high *= gateFactor(pair.y);
      });
    }
  }

  __device__ int tokenOf(int query) const { return (earlierHeads_ + query) * rowsPerQuery_ >> 16; }
  __device__ int positionOf(int query) const { return position_ + tokenOf(query); }

  int kvHead_, firstHead_, heads_, blocks_;
  int row_, position_, earlierHeads_;  // of the first query
  int rowsPerQuery_;                   // in fixed point
  int lastPosition_, firstCommonKey_, slot_;
};

}  // namespace octavo::cuda
