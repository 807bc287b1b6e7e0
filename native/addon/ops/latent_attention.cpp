#include "core/ops/latent_attention.h"

#include <bit>

#include "addon/checks.h"
#include "addon/ops/rope.h"

namespace octavo {

using enum DType;

LatentAttentionOp read(Tag<LatentAttentionOp>, const Fields& op, Views& views) {
  LatentAttentionOp attention{.queries = views.tensor(op, "queries"),
                              .compressed = views.tensor(op, "compressed"),
                              .heads = op.count("heads"),
                              .keySize = op.count("keySize"),
                              .ropeSize = op.count("ropeSize"),
                              .valueSize = op.count("valueSize"),
                              .latentNorm = views.optionalNorm(op, "latentNorm"),
                              .expansion = views.matrix(op, "expansion"),
                              .scale = op.real("scale"),
                              .cache = views.tensor(op, "cache"),
                              .blockSize = op.count("blockSize"),
                              .cacheScale = op.real("cacheScale"),
                              .drafts = op.flag("drafts"),
                              .output = views.tensor(op, "output")};
  attention.rope = optionalRope(op, views);
  return attention;
}

void check(const LatentAttentionOp& op, const Target&) {
  for (const int size : {op.keySize, op.ropeSize, op.valueSize, op.latentSize()}) {
    require(size > 0 && size % kLatentSizeMultiple == 0, "sizes must be positive multiples of 16, not ", size);
  }
  const int64_t heads = op.heads, rows = op.queries.rows;
  const DType activations = op.queries.dtype;
  checkActivations(op.queries, "queries", {bf16, f32});
  checkShape(op.queries, "queries", rows, heads * (op.keySize + op.ropeSize));
  checkActivations(op.compressed, "compressed", {activations});
  checkShape(op.compressed, "compressed", rows, op.latentSize() + op.ropeSize);
  require(op.latentNorm.kind == Norm::rms, "the latent needs an RMS norm");
  checkNorm(op.latentNorm, op.latentSize());
  if (op.rope.frequencies) checkVector(op.rope.frequencies, "frequencies", op.ropeSize / 2);
  checkType(op.expansion.dtype, "expansion", {activations});
  const int64_t expanded = heads * (op.keySize + op.valueSize);
  require(op.expansion.rows == expanded, "expansion has ", op.expansion.rows, " rows, and its heads need ", expanded);
  require(std::has_single_bit(static_cast<unsigned>(op.blockSize)), "blockSize must be a power of two");
  checkActivations(op.cache, "cache", {activations, f8});
  checkShape(op.cache, "cache", op.cache.rows, int64_t{op.blockSize} * op.compressed.columns);
  require(op.cacheScale > 0, "cacheScale must be positive");
  require(op.cache.dtype == f8 || op.cacheScale == 1, "only an f8 cache has a scale");
  checkActivations(op.output, "output", {activations});
  checkShape(op.output, "output", rows, heads * op.valueSize);
  checkApart(op.output, op.queries, "queries");
  checkApart(op.output, op.compressed, "compressed");
}

}  // namespace octavo
