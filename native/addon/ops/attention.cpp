#include "core/ops/attention.h"

#include <bit>

#include "addon/checks.h"
#include "addon/ops/rope.h"

namespace octavo {

using enum DType;

AttentionOp read(Tag<AttentionOp>, const Fields& op, Views& views) {
  AttentionOp attention{.qkv = views.tensor(op, "qkv"),
                        .gated = op.has("gated") && op.flag("gated"),
                        .heads = op.count("heads"),
                        .kvHeads = op.count("kvHeads"),
                        .headSize = op.count("headSize"),
                        .groupSize = op.count("groupSize"),
                        .groupOffset = op.count("groupOffset"),
                        .queryNorm = views.optionalNorm(op, "queryNorm"),
                        .keyNorm = views.optionalNorm(op, "keyNorm"),
                        .scale = op.real("scale"),
                        .window = op.count("window"),
                        .cache = views.tensor(op, "cache"),
                        .blockSize = op.count("blockSize"),
                        .keyScale = op.real("keyScale"),
                        .valueScale = op.real("valueScale"),
                        .output = views.tensor(op, "output")};
  attention.outputScale = outputScaleOf(op, attention.output);
  attention.rope = optionalRope(op, views);
  return attention;
}

void check(const AttentionOp& op, const Target& target) {
  require(op.heads > 0 && op.headSize > 0 && op.headSize % 2 == 0, "there must be heads, of an even size");
  require(op.groupOffset < op.groupSize, "groupOffset must be below groupSize");
  const int kvHeads = (op.heads - 1 + op.groupOffset) / op.groupSize + 1;
  require(op.kvHeads == kvHeads, "the query heads read ", kvHeads, " KV heads, not ", op.kvHeads);
  const int64_t headSize = op.headSize;
  const int64_t columns = ((op.gated ? 2 : 1) * int64_t{op.heads} + int64_t{2} * op.kvHeads) * headSize;
  checkActivations(op.qkv, "qkv", {bf16, f32});
  require(op.qkv.columns >= columns, "qkv has ", op.qkv.columns, " columns, and its heads need ", columns);
  for (const Norm* norm : {&op.queryNorm, &op.keyNorm}) {
    require(norm->kind != Norm::layer, "queries and keys take only RMS norms");
    checkNorm(*norm, op.headSize);
  }
  if (op.rope.frequencies) checkVector(op.rope.frequencies, "frequencies", std::min(op.rope.pairs(), op.headSize / 2));
  require(std::has_single_bit(static_cast<unsigned>(op.blockSize)), "blockSize must be a power of two");
  checkType(op.cache.dtype, "cache", {op.qkv.dtype, f8});
  checkShape(op.cache, "cache", op.cache.rows, 2 * headSize * op.kvHeads * op.blockSize);
  checkAligned(op.cache, "cache");
  if (op.cache.stride != op.cache.columns) checkActivations(op.cache, "cache", {op.cache.dtype});
  require(op.keyScale > 0 && op.valueScale > 0, "keyScale and valueScale must be positive");
  require(op.cache.dtype == f8 || (op.keyScale == 1 && op.valueScale == 1), "only an f8 cache has scales");
  checkActivations(op.output, "output", {op.qkv.dtype, f8});
  checkShape(op.output, "output", op.qkv.rows, op.heads * headSize);
  checkOutputScale(op.output, op.outputScale, target);
  checkApart(op.output, op.qkv, "qkv");
}

}  // namespace octavo
