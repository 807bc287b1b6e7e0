// Merges the means that a prefill kernel leaves for the parts of split keys, and those that decoding leaves of keys
// that are not shared.
#include "cuda/attention/query_block.cuh"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kRun = 4;

// The blocks of a split's parts deal out its queries. A thread takes a run of one.
__global__ void __launch_bounds__(kThreads) mergeParts(const __grid_constant__ Prefill prefill) {
  letNextKernelStart();
  const AttentionOp& op = prefill.op;
  const PrefillWork work = prefill.work[blockIdx.x];
  const QueryBlock block(prefill, blockIdx.x, blockIdx.y);
  awaitEarlierKernels();
  const int runs = op.headSize / kRun;
  for (int index = threadIdx.x;; index += kThreads) {
    const int query = work.part + index / runs * work.parts, dimension = index % runs * kRun;
    if (query >= block.queries) return;
    Run<float, kRun> mean{};
    float largest = kNoScore, total = 0;
    const auto add = [&](const float* source) {
      const auto values = loadRun<kRun>(source + dimension);
      const float logWeight = source[op.headSize], raised = fmaxf(largest, logWeight);
      const float decay = fastExp2(largest - raised), weight = fastExp2(logWeight - raised);
      largest = raised, total = total * decay + weight;
      for (int i = 0; i < kRun; i++) mean[i] = mean[i] * decay + values[i] * weight;
    };
    const int row = block.rowOf(query), column = block.columnOf(op, query);
    if (block.shared) add(prefill.ownMeans + (row * op.heads + column / op.headSize) * partFloatsOf(op.headSize));
#pragma unroll 8
    for (int part = 0; part < block.parts; part++) add(block.partOf(prefill, query, part - work.part));
    const bf16* const gates = block.source(op, query) + op.firstGateColumn() + dimension;
    for (int i = 0; i < kRun; i++) mean[i] *= (op.gated ? gateFactor(gates[i]) : 1) / total;
    storeRun(op.output, row, column + dimension, mean);
  }
}

}  // namespace

PrefillLaunch compileMerge(Context& context) {
  return [&context, kernel = context.load(mergeParts)](const Prefill& prefill, int count) {
    context.launch(kernel, {dim3(count, prefill.op.kvHeads), kThreads}, prefill);
  };
}

}  // namespace octavo::cuda
