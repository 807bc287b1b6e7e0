// Hands a step's long sequences to the chunked form, as many at a time as its scratch memory holds.
#include <atomic>

#include "cuda/delta/chunk.cuh"

namespace octavo::cuda {

// Each sequence may end in a chunk that is not full.
constexpr int kSpareChunks = 8;
constexpr int kMostHeads = 256;

static std::atomic<uint64_t> lastMark;

DeltaLaunch compileChunkedDelta(Context& context, const DeltaOp& op) {
  const size_t chunkBytes = withDeltaHeadSize(op, [&]<int kSize>() { return sizeof(PreparedChunk<kSize>); });
  const int capacity = ceilDivide(op.output.rows, kChunkRows) + kSpareChunks;
  // The marks come first, and have the same room in every op, so that no chunk is ever read as one.
  const size_t markCount = roundUp(kMostHeads * (ceilDivide(context.limits.tokens, kChunkRows) + kSpareChunks), 32);
  require(op.heads <= kMostHeads, "CUDA runs the delta rule for at most 256 heads on a rank");
  const Allocation memory =
      context.scratch(Scratch::deltaChunks, markCount * sizeof(uint64_t) + capacity * chunkBytes * op.heads);
  const ChunkLaunch prepare = compileChunkPreparation(context, op), scan = compileChunkScan(context, op);
  return [=, &context](const StepShape& shape, DeltaSplit split) {
    auto* const marks = static_cast<uint64_t*>(memory.get());
    ChunkBatch batch{op, context.step, marks + markCount, marks};
    const auto flush = [&] {
      batch.mark = ++lastMark;
      prepare(batch);
      scan(batch);
      batch.runCount = batch.chunkCount = 0;
    };
    for (int index = 0; index < shape.step->sequences; index++) {
      const Sequence& sequence = shape.step->sequence(index);
      const int rows = split.chunkedRows(sequence), chunks = ceilDivide(rows, kChunkRows);
      if (rows == 0) continue;
      if (batch.runCount == ChunkBatch::kMostRuns || batch.chunkCount + chunks > capacity) flush();
      batch.runs[batch.runCount++] = {index, sequence.firstRow, rows, batch.chunkCount};
      batch.chunkCount += chunks;
    }
    if (batch.runCount > 0) flush();
  };
}

}  // namespace octavo::cuda
