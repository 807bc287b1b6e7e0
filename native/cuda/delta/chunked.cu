// Hands a step's long sequences to the chunked form, as many at a time as its scratch memory holds.
#include "cuda/delta/chunk.cuh"

namespace octavo::cuda {

// Each sequence may end in a chunk that is not full.
constexpr int kSpareChunks = 8;

Launch compileChunkedDelta(Context& context, const DeltaOp& op, DeltaSplit split) {
  const size_t chunkBytes = withDeltaHeadSize(op, [&]<int kSize>() { return sizeof(PreparedChunk<kSize>); });
  const int capacity = ceilDivide(op.output.rows, kChunkRows) + kSpareChunks;
  const Allocation prepared = context.scratch(Scratch::deltaChunks, capacity * chunkBytes * op.heads);
  const ChunkLaunch prepare = compileChunkPreparation(context, op), scan = compileChunkScan(context, op);
  return [=, &context](const StepShape& shape) {
    ChunkBatch batch{op, context.step, prepared.get()};
    const auto flush = [&] {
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
