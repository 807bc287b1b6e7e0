// Attention for sequences with few new tokens, whose cost is reading the cache.
//
// A block takes a few tiles of queries of one KV head, over one part of the keys. One warp streams those keys into a
// ring, starting before the previous kernel ends. A query's arithmetic does not depend on the queries beside it.
#include "cuda/attention/decode/new_heads.cuh"
#include "cuda/attention/decode/parts.cuh"
#include "cuda/attention/decode/rounds.cuh"
#include "cuda/attention/decode/task_queue.cuh"

namespace octavo::cuda {
namespace {

using namespace decode;

constexpr int kThirdSharedBytes = 74 * 1024;

template <typename S>
class Decoder {
 public:
  __device__ Decoder(const Parameters& parameters, const Task& task, uint8_t* memory, const Layout<S>& layout,
                     KeyRing<S>& ring, Mean<S>* earlier)
      : parameters_(parameters),
        task_(task),
        memory_(memory),
        layout_(layout),
        ring_(ring),
        earlier_(earlier),
        parts_(parameters, task, control()) {}

  __device__ void run() {
    const NewHeads<S> heads(parameters_, task_, memory_, layout_);
    syncAttenders();
    awaitEarlierKernels();
    heads.prepare();
    attend<1>();
    if (task_.work.parts > 1) parts_.join();
  }

 private:
  __device__ Control& control() const { return *reinterpret_cast<Control*>(memory_); }

  template <int kTiles>
  __device__ void attend() {
    if constexpr (kTiles < S::kMostTiles) {
      if (task_.queries() > kTiles * kTileQueries) return attend<kTiles + 1>();
    }
    ring_.thread = keptThreadIndex();  // anew, or every variant's addresses would be worked out ahead, and spilt
    syncAttenders();
#pragma unroll 1
    for (int key = task_.firstKey;;) {
      const int end = parameters_.deterministic ? min(task_.endKey, segmentStart(segmentOf(key) + 1)) : task_.endKey;
      Mean<S> means[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; tile++) means[tile] = Mean<S>::empty();
      Rounds<S, kTiles>(parameters_.op, task_, memory_, layout_, ring_, means).run(key, end);
      // The means move down in their registers, so that one copy of the code serves them all.
#pragma unroll 1
      for (int tile = 0; tile < kTiles; tile++) {
        endSegment(means[0], tile, key > task_.firstKey, end < task_.endKey);
#pragma unroll
        for (int next = 1; next < kTiles; next++) means[next - 1] = means[next];
      }
      if (end == task_.endKey) return;
      key = end;
    }
  }

  // Only a deterministic task has several segments. Hiding the index keeps their sum out of the registers.
  __device__ Mean<S>& earlier(int tile) const {
    asm volatile("" : "+r"(tile));
    return earlier_[tile];
  }

  __device__ void endSegment(Mean<S> mean, int tile, bool follows, bool precedes) {
    if (follows) {
      const Mean<S> segment = mean;
      (mean = earlier(tile)).add(segment);
    }
    if (precedes) {
      earlier(tile) = mean;
    } else if (task_.work.parts > 1) {
      parts_.store(mean, tile);
    } else {
      mean.write(parameters_, control(), task_, ring_.thread, tile);
    }
  }

  const Parameters& parameters_;
  const Task& task_;
  uint8_t* const memory_;
  const Layout<S>& layout_;
  KeyRing<S>& ring_;
  Mean<S>* const earlier_;
  const Parts<S> parts_;
};

// With more registers, a block would not fit beside a linear's.
template <typename S>
__global__ void __maxnreg__(128) decodeTasks(const __grid_constant__ Parameters parameters) {
  letNextKernelStart();
  uint8_t* const memory = dynamicSharedMemory();
  const Layout<S> layout(parameters.plan->mostDecodedRows, parameters.headsPerBlock);
  KeyRing<S> ring(parameters, memory, layout.ring);
  TaskQueue queue(parameters, *reinterpret_cast<Control*>(memory));
  __syncthreads();
  if (uniform(threadIdx.x / kWarp) == kWarps) {
    queue.post([&](const Task& task) {
      if (parameters.appended) awaitEarlierKernels();
      if (!task.allRun) NewHeads<S>::prefetch(parameters.op, task);
      ring.feed(task);
    });
    awaitAllCopies();
  } else {
    Mean<S> earlier[S::kMostTiles];
    queue.take([&](const Task& task) { Decoder<S>(parameters, task, memory, layout, ring, earlier).run(); });
  }
  awaitEarlierKernels();  // a block with no task still holds its place
}

// A small step leaves multiprocessors idle, so a wide group of heads spreads over more of them.
int blocksPerKvHeadOf(const Context& context, const AttentionOp& op) {
  const int spread = ceilDivide(widestGroup(op), kTileQueries);
  const bool fits = op.qkv.rows * op.kvHeads * spread <= context.multiprocessors;
  return fits ? spread : ceilDivide(widestGroup(op), mostQueriesOf(op.headSize));
}

int headsPerBlockOf(const Context& context, const AttentionOp& op) {
  return ceilDivide(widestGroup(op), blocksPerKvHeadOf(context, op));
}

}  // namespace

AttentionBudget budgetOf(const Context& context, const AttentionOp& op) {
  return {context.multiprocessors,
          context.deterministic,
          op.kvHeads * blocksPerKvHeadOf(context, op),
          mostQueriesOf(op.headSize) / headsPerBlockOf(context, op),
          op.kvHeads,
          widestGroup(op),
          op.headSize,
          op.blockSize,
          op.window > 0};
}

Launch compileDecode(Context& context, const AttentionOp& op, float* ownMeans) {
  return withHeadType(op, [&]<int kHeadSize, typename Cached>() -> Launch {
    using S = Shape<kHeadSize, Cached>;
    const int blocksPerKvHead = blocksPerKvHeadOf(context, op), headsPerBlock = headsPerBlockOf(context, op);
    const int leastShared = Layout<S>(mostQueriesOf(op.headSize), headsPerBlock).ring + 2 * S::kSlotBytes;
    require(leastShared <= context.sharedBytesPerBlock, "this card has too little shared memory for the head size");
    const AttentionBudget budget = budgetOf(context, op);
    const size_t splitBlocks = budget.mostSplitParts() * budget.blocksPerPart;
    const Allocation parts =
        context.scratch(Scratch::attentionParts, splitBlocks * S::kMostTiles * Mean<S>::kStoredChunks * sizeof(float4));
    const Allocation counters = context.scratch(Scratch::attentionCounters, (1 + splitBlocks) * sizeof(unsigned));
    // A small step waits for its instructions to arrive, so the smallest have a kernel of their own, of a third the
    // size.
    const bool oneTile = op.qkv.rows * headsPerBlock <= kTileQueries;
    const auto full = context.load(decodeTasks<S>),
               least = oneTile ? context.load(decodeTasks<Shape<kHeadSize, Cached, 1>>) : full;
    return [=, &context](const StepShape& shape) {
      // With many tasks, further blocks on a multiprocessor hide each other's latency.
      Grid grid = context.oneBlockEach(kAttenders + kWarp);
      const int tasksEach = ceilDivide(shape.decodeSpans * budget.blocksPerPart, context.multiprocessors);
      const int blocksEach = std::min(tasksEach, tasksEach > 4 && leastShared <= kThirdSharedBytes ? 3 : 2);
      grid.blocks.x *= blocksEach;
      if (blocksEach == 3) grid.sharedBytes = kThirdSharedBytes;
      auto* const draws = static_cast<unsigned*>(counters.get());
      context.launch(
          shape.appends ? full : least, grid,
          {op, context.step, context.plan, static_cast<float4*>(parts.get()), ownMeans, draws + 1, draws,
           Divisor(budget.blocksPerPart), Divisor(blocksPerKvHead), headsPerBlock, op.valueScale / op.outputScale,
           int(grid.sharedBytes), context.multiprocessors, context.hopper, context.deterministic, shape.appends});
    };
  });
}

}  // namespace octavo::cuda
