// Merges the means that a prefill kernel leaves for the parts of split keys, and those that decoding leaves of keys
// that are not shared.
#include "cuda/attention/query_block.cuh"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 384;
constexpr int kRun = 4, kInFlight = 8;

// The blocks of a split's parts deal out its queries. A thread takes a run of one.
__global__ void __launch_bounds__(kThreads, 2) mergeParts(const __grid_constant__ Prefill prefill) {
  letNextKernelStart();
  const AttentionOp& op = prefill.op;
  const PrefillWork work = prefill.work[blockIdx.x];
  const QueryBlock block(prefill, blockIdx.x, blockIdx.y);
  awaitEarlierKernels();
  const int runs = op.headSize / kRun;
  for (int index = threadIdx.x;; index += kThreads) {
    const int query = work.part + index / runs * work.parts, dimension = index % runs * kRun;
    if (query >= block.queries) return;
    const int row = block.rowOf(query), column = block.columnOf(op, query);
    const auto sourceOf = [&](int part) -> const float* {
      if (part < block.parts) return block.partOf(prefill, query, part - work.part);
      return prefill.ownMeans + (row * op.heads + column / op.headSize) * partFloatsOf(op.headSize);
    };
    Run<float, kRun> mean{};
    float largest = kNoScore, total = 0;
#pragma unroll 1
    for (int first = 0, count = block.parts + block.shared; first < count; first += kInFlight) {
      Run<float, kRun> means[kInFlight];
      float logWeights[kInFlight], raised = largest;
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        means[i] = {}, logWeights[i] = -INFINITY;
        if (first + i >= count) continue;
        const float* const source = sourceOf(first + i);
        means[i] = loadRun<kRun>(source + dimension), logWeights[i] = source[op.headSize];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i++) raised = fmaxf(raised, logWeights[i]);
      const float decay = fastExp2(largest - raised);
      largest = raised, total *= decay;
      for (int j = 0; j < kRun; j++) mean[j] *= decay;
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const float weight = fastExp2(logWeights[i] - largest);
        total += weight;
        for (int j = 0; j < kRun; j++) mean[j] += weight * means[i][j];
      }
    }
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
