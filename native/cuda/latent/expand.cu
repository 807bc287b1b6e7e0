// The expanded form: gathers cached tokens, has the linear's kernel make keys and values of them, and attends.
#include <algorithm>
#include <span>

#include "cuda/latent/expanded.h"
#include "cuda/linear/kernels.h"
#include "cuda/ptx.cuh"

namespace octavo::cuda::latent {
namespace {

constexpr int kTokenRuns = kTokenSize / kRun;
constexpr size_t kTokenBytes = kTokenSize * sizeof(bf16), kHeadBytes = kExpandedSize * sizeof(bf16);

// A block a group of tokens, and a thread a run.
template <typename Cached>
__global__ void __launch_bounds__(kGroupTokens* kTokenRuns)
    gather(const __grid_constant__ LatentAttentionOp op, const Step* step, const __grid_constant__ ExpandedPass pass) {
  using Group = TokenGroup<Cached>;
  letNextKernelStart();
  const int token = threadIdx.x / kTokenRuns, run = threadIdx.x % kTokenRuns, key = blockIdx.x * kGroupTokens + token;
  int index = 0;
  while (index + 1 < pass.count && pass.sequences[index + 1].firstKey <= key) index++;
  const ExpandedSequence& sequence = pass.sequences[index];
  const int position = key - sequence.firstKey;
  uint8_t* const group =
      position < sequence.position + sequence.rows ? Group::find(op, step->at(sequence.blocks), position) : nullptr;
  awaitEarlierKernels();

  Run<float, kRun> values{};
  if (group) {
    Run<uint32_t, Group::kRunWords> words;
#pragma unroll
    for (int word = 0; word < Group::kRunWords; word++) words[word] = Group::wordOf(group, token, run, word);
    Run<Cached, kRun> stored;
    memcpy(&stored, &words, sizeof stored);
#pragma unroll
    for (int i = 0; i < kRun; i++) values[i] = static_cast<float>(stored[i]) * op.cacheScale;
  }
  storeRun(pass.tokens.row<bf16>(key) + run * kRun, values);
}

int paddedKeys(const ExpandedSequence& sequence) { return roundUp(sequence.position + sequence.rows, kExpandedTile); }

// Longest first.
std::vector<ExpandedSequence> listExpanded(const Step& step, FormRule rule) {
  std::vector<ExpandedSequence> list;
  for (const Sequence& sequence : std::span(&step.sequence(0), step.sequences)) {
    if (!rule.expands(sequence)) continue;
    list.push_back({sequence.firstRow, sequence.rowCount, sequence.position, sequence.blocks});
  }
  std::ranges::sort(list, std::greater{}, paddedKeys);
  return list;
}

// Sequences share a pass while all their heads fit. Returns its keys.
int takeSequences(std::span<const ExpandedSequence>& left, size_t keysOfAllHeads, ExpandedPass& pass) {
  int keys = 0;
  for (pass.count = 0; pass.count < kPassSequences && !left.empty(); left = left.subspan(1)) {
    if (keys > 0 && keys + paddedKeys(left[0]) > keysOfAllHeads) break;
    (pass.sequences[pass.count++] = left[0]).firstKey = keys;
    keys += paddedKeys(left[0]);
  }
  return keys;
}

RowLaunch compileProduct(Context& context, const LatentAttentionOp& op, const ExpandedPass& pass) {
  LinearOp linear{.extent = Extent::tokens, .input = pass.tokens, .weight = op.expansion, .gain = 1};
  linear.input.columns = kLatentSize;
  // Whole rows of tiles are contiguous.
  linear.weight.data = static_cast<bf16*>(op.expansion.data) + size_t(pass.firstHead) * kExpandedSize * kLatentSize;
  linear.weight.rows = pass.heads * kExpandedSize;
  linear.output = pass.expanded;
  return compileWarpgroupGemm(context, linear, nullptr);
}

}  // namespace

Expansion compileExpansion(Context& context, const LatentAttentionOp& op, const Allocation& scratch, size_t bytes) {
  const auto kernel = context.load(op.cache.dtype == DType::f8 ? gather<f8> : gather<bf16>);
  const auto attend = compileExpandedAttention(context, op);
  compileProduct(context, op, {.heads = 1});  // loads its kernels
  const int mostKeys = bytes / (kTokenBytes + kHeadBytes) / kExpandedTile * kExpandedTile;
  const auto launch = [=, &context](const Step& step, FormRule rule) {
    const std::vector<ExpandedSequence> sequences = listExpanded(step, rule);
    for (std::span<const ExpandedSequence> left = sequences; !left.empty();) {
      ExpandedPass pass;
      const int keys = takeSequences(left, bytes / (kTokenBytes + op.heads * kHeadBytes), pass);
      pass.tokens = {scratch.get(), DType::bf16, keys, kTokenSize, kTokenSize};
      context.launch(kernel, {dim3(keys / kGroupTokens), kGroupTokens * kTokenRuns}, op, context.step, pass);
      const int turns = ceilDivide<int>(op.heads, (bytes / keys - kTokenBytes) / kHeadBytes);
      for (int turn = 0; turn < turns; turn++) {
        pass.firstHead = op.heads * turn / turns, pass.heads = op.heads * (turn + 1) / turns - pass.firstHead;
        const int columns = pass.heads * kExpandedSize;
        pass.expanded = {pass.tokens.row<bf16>(keys), DType::bf16, keys, columns, columns};
        compileProduct(context, op, pass)(keys);
        attend(pass);
      }
    }
  };
  return {launch, mostKeys};
}

}  // namespace octavo::cuda::latent
