// Online softmax attention to the cached latents, for one vector of absorbed queries and one part of the keys.
//
// Each query has a lane, so the cache can hold plain rows, which serve as keys and as values. Keys come in segments at
// fixed positions, and a masked key adds exactly zero, so a query's result does not depend on its batch or chunk.
#pragma once

#include "core/ops/latent_attention.h"
#include "core/step.h"
#include "cpu/kernels/key_parts.h"

namespace octavo::cpu::OCTAVO_ISA {

inline char* cachedToken(const LatentAttentionOp& op, const Step& step, const Sequence& sequence, int position) {
  const int block = step.at(sequence.blocks)[position / op.blockSize];
  return addressOf(op.cache, block, position % op.blockSize * op.compressed.columns);
}

class LatentAttender {
 public:
  static size_t scratchBytes(const LatentAttentionOp& op) {
    const size_t width = op.compressed.columns;
    return sizeof(Floats) * (width + op.latentSize() + kSegmentKeys) + sizeof(float) * kSegmentKeys * width;
  }

  LatentAttender(const LatentAttentionOp& op, const Step& step, const Sequence& sequence, void* scratch)
      : op_(op),
        step_(step),
        sequence_(sequence),
        width_(op.compressed.columns),
        queries_(static_cast<Floats*>(scratch)),
        sums_(queries_ + width_),
        scores_(sums_ + op.latentSize()),
        tokens_(reinterpret_cast<float*>(scores_ + kSegmentKeys)) {}

  // `rows` holds the batch's queries.
  void run(const float* rows, const QueryBatch& batch, int start, Partials partials) {
    const int first = batch.first, count = batch.count;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int query = std::min(lane, count - 1);
      positions_[lane] = sequence_.position + (first + query) / op_.heads;
      for (int i = 0; i < width_; ++i) queries_[i][lane] = rows[query * width_ + i];
    }
    std::fill_n(sums_, op_.latentSize(), Floats{});
    const int end = std::min(batch.endKey, start + kPartKeys);
    for (int key = start; key < end; key += kSegmentKeys) addSegment(key, std::min(kSegmentKeys, end - key));
    for (int lane = 0; lane < count; ++lane) {
      for (int i = 0; i < op_.latentSize(); ++i) partials.sums(lane)[i] = sums_[i][lane] * op_.cacheScale;
      partials.largest(lane) = largest_[lane];
      partials.total(lane) = totals_[lane];
    }
  }

 private:
  static constexpr int kSegmentKeys = 32;
  static constexpr int kSums = 8;

  // sums[i] += Σj scalars[i · across + j · along] · vectors[j], for kSums of them.
  [[gnu::always_inline]] static void addProducts(Floats* sums, const float* scalars, int across, int along,
                                                 const Floats* vectors, int depth) {
    Floats held[kSums];
    std::copy_n(sums, kSums, held);
    for (int j = 0; j < depth; ++j, scalars += along) {
#pragma GCC unroll 8
      for (int i = 0; i < kSums; ++i) held[i] = multiplyAdd(splat(scalars[i * across]), vectors[j], held[i]);
    }
    std::copy_n(held, kSums, sums);
  }

  void widenToken(int position, float* target) const {
    const char* source = cachedToken(op_, step_, sequence_, position);
    if (op_.cache.dtype != DType::f8) return widenRow(op_.cache.dtype, source, target, width_);
    // A code's bits, moved into an f16, give its value / 256. NaN's also sets the exponent's top bit.
    for (int i = 0; i < width_; i += kLanes) {
      const Halves codes = __builtin_convertvector(loadUnaligned<Vector<uint8_t, kLanes>>(source + i), Halves);
      const Halves magnitudes = codes & 0x7f;
      store(target + i, widenHalves((codes & 0x80) << 8 | magnitudes << 7 | ((magnitudes + 1) & 0x80) << 7) * 256.f);
    }
  }

  void addSegment(int firstKey, int keys) {
    for (int key = 0; key < keys; ++key) widenToken(firstKey + key, tokens_ + key * width_);
    std::fill_n(scores_, kSegmentKeys, Floats{});
    for (int key = 0; key < keys; key += kSums) {
      addProducts(scores_ + key, tokens_ + key * width_, width_, 1, queries_, width_);
    }
    Floats largest = largest_;
    for (int key = 0; key < keys; ++key) {
      scores_[key] = positions_ >= firstKey + key ? scores_[key] * (op_.scale * op_.cacheScale) : splat(-kInfinity);
      largest = larger(largest, scores_[key]);
    }
    const Floats decay = exponential(largest_ - largest);
    largest_ = largest;
    totals_ *= decay;
    for (int key = 0; key < keys; ++key) totals_ += scores_[key] = exponential(scores_[key] - largest);
    for (int first = 0; first < op_.latentSize(); first += kSums) {
      for (int i = first; i < first + kSums; ++i) sums_[i] *= decay;
      addProducts(sums_ + first, tokens_ + first, 1, width_, scores_, keys);
    }
  }

  const LatentAttentionOp& op_;
  const Step& step_;
  const Sequence& sequence_;
  const int width_;
  Floats *const queries_, *const sums_, *const scores_;
  float* const tokens_;  // The segment's, widened.
  Ints positions_ = {};
  Floats largest_ = splat(std::numeric_limits<float>::lowest()), totals_ = {};
};

}  // namespace octavo::cpu::OCTAVO_ISA
