// A block carries one head's state through a sequence's chunks. Each scanning warp holds 16 value channels of Sᵀ as
// the sums of a product, so every result is the next product's first operand, and warps exchange nothing.
// Four more warps finish the outputs and refill the ring.
#include "cuda/delta/core_product.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda {
namespace {

constexpr int kMostStages = 3;
constexpr int kFinishers = kWarpgroup;
constexpr int kFinishersBarrier = 1;

template <int kSize>
constexpr int kScanners = kSize / kFragmentSize * kWarp;

template <int kSize>
struct Shared {
  Barrier loaded[kMostStages], scanned[kMostStages];
  alignas(16) float gains[kSize];
  PreparedChunk<kSize> stages[kMostStages];  // a chunk's outputs take the place of its values

  static size_t bytes(int stages) { return sizeof(Shared) - (kMostStages - stages) * sizeof(PreparedChunk<kSize>); }
};

template <int kSize>
struct Task {
  const ChunkBatch& batch;
  Shared<kSize>& shared;
  int stages;
  const DeltaOp& op = batch.op;
  const int head = blockIdx.x;
  const ChunkBatch::Run& run = batch.runs[blockIdx.y];
  const int chunks = ceilDivide(run.rows, kChunkRows);

  __device__ const Sequence& sequence() const { return batch.step->sequence(run.sequence); }
  __device__ int savedSlot() const { return savedSlotAfter(*batch.step, sequence(), run.rows - 1); }
};

template <int kCount>
__device__ void packFragments(Fragment (&fragments)[kCount], const float (&sums)[2 * kCount][4]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) packFragment(fragments[i], sums + 2 * i);
  // Or the compiler moves the packing in among the products.
#pragma unroll
  for (int i = 0; i < 4 * kCount; i++) asm volatile("" : "+r"(fragments[i / 4][i % 4]));
}

template <int kSize, typename Products>
__device__ void scanChunk(float (&state)[kSize / 8][4], PreparedChunk<kSize>& chunk, int firstChannel) {
  float change[kChunkRows / 8][4], output[kChunkRows / 8][4] = {};
  Fragment before[kSize / kFragmentSize], changes[kChunkFragments], outputs[kChunkFragments];
  chunk.values.load(firstChannel, change);
  packFragments(before, state);
  pin(change);
  pin(output);
#pragma unroll
  for (int run = 0; run < kSize / 8; run++) {
    const auto decays = loadRun<2>(chunk.decays + 8 * run + threadIdx.x % 4 * 2);
#pragma unroll
    for (int i = 0; i < 4; i++) state[run][i] *= decays[i % 2];
  }
  pin(state);
  Products::start(change, before, chunk.recall);
  Products::template await<0>(change);
  Products::start(output, before, chunk.queries);
  packFragments(changes, change);
  Products::start(output, changes, chunk.attention);
  Products::start(state, changes, chunk.keys);
  Products::template await<1>(output);
  packFragments(outputs, output);
  chunk.values.store(firstChannel, outputs);
  Products::template await<0>(state);
}

template <int kSize, typename Products>
__device__ void scanChunks(const Task<kSize>& task) {
  const int lane = threadIdx.x % kWarp, firstChannel = threadIdx.x / kWarp * kFragmentSize;
  float state[kSize / 8][4] = {};
  const auto forEachValue = [&](int slot, auto body) {
    float* first = stateOf<kSize>(task.op, slot, task.head) + lane % 4 * 2 * kSize + firstChannel + lane / 4;
#pragma unroll
    for (int i = 0; i < kSize / 2; i++) body(state[i / 4][i % 4], first[(i / 4 * 8 + i % 2) * kSize + i / 2 % 2 * 8]);
  };
  const int slot = task.sequence().state, savedSlot = task.savedSlot();
  if (slot >= 0) forEachValue(slot, [](float& held, float& stored) { held = stored; });
  awaitEarlierKernels();
  RingCursor cursor;
  for (int chunk = 0; chunk < task.chunks; chunk++, cursor.advance(task.stages)) {
    task.shared.loaded[cursor.stage].wait(cursor.parity);
    scanChunk<kSize, Products>(state, task.shared.stages[cursor.stage], firstChannel);
    __syncwarp();
    if (lane == 0) task.shared.scanned[cursor.stage].arrive();
  }
  forEachValue(savedSlot, [](float& held, float& stored) { stored = held; });
}

// Four lanes share a row, and each four have two rows of a chunk.
template <int kSize, bool kHopper>
class Finisher {
  static constexpr int kRows = 2;
  static constexpr int kSpans = ceilDivide(kSize, 32);  // a narrower head is done twice over
  using Pairs = Run<uint32_t, 4>;

 public:
  __device__ explicit Finisher(const Task<kSize>& task) : task_(task) {}

  __device__ void run() {
    if (thread_ < kSize) shared_.gains[thread_] = op_.norm.weight.row<float>(0)[thread_];
    const int savedSlot = task_.savedSlot();
    awaitEarlierKernels();
    for (int chunk = 0; chunk < min(task_.stages, task_.chunks); chunk++) fill(chunk, chunk);
#pragma unroll
    for (int i = 0; i < kRows * kSpans; i++) fetchGate(0, i / kSpans, i % kSpans);
    saveRecentInputs(savedSlot);
    RingCursor cursor;
    for (int chunk = 0; chunk < task_.chunks; chunk++, cursor.advance(task_.stages)) {
      shared_.scanned[cursor.stage].wait(cursor.parity);
      Pairs outputs[kRows][kSpans];
#pragma unroll
      for (int i = 0; i < kRows * kSpans; i++) {
        const int channel = (i % kSpans * 32 + lane_ % 8 / 2 * 8 + lane_ / 8 * 2 + lane_ % 2) % kSize;
        const uint4& piece = shared_.stages[cursor.stage].values.at(channel, pieceOf(i / kSpans));
        loadMatricesTransposed(outputs[i / kSpans][i % kSpans].values, sharedAddress(&piece));
      }
      syncThreads(kFinishersBarrier, kFinishers);
      if (chunk + task_.stages < task_.chunks) fill(cursor.stage, chunk + task_.stages);
#pragma unroll
      for (int row = 0; row < kRows; row++) finish(chunk, row, outputs[row]);
    }
  }

 private:
  __device__ int pieceOf(int row) const { return thread_ / kWarp * kRows + row; }
  __device__ int rowOf(int chunk, int row) const {
    return chunk * kChunkRows + ValueTile<kSize>::rowOf(pieceOf(row), lane_ / 4);
  }
  __device__ int channelOf(int span) const { return lane_ % 4 * 8 % kSize + span * 32; }
  __device__ bf16* addressOf(const Tensor& tensor, int row, int span) const {
    return tensor.row<bf16>(task_.run.firstRow + row) + task_.head * kSize + channelOf(span);
  }

  __device__ void fill(int stage, int chunk) const {
    constexpr int kBytes = sizeof(PreparedChunk<kSize>);
    const auto* source =
        reinterpret_cast<const char*>(&task_.batch.template chunk<kSize>(task_.run.firstChunk + chunk, task_.head));
    const uint32_t target = sharedAddress(&shared_.stages[stage]);
    Barrier& loaded = shared_.loaded[stage];
    if constexpr (kHopper) {
      if (thread_ != 0) return;
      exposeToAsyncUnits();
      loaded.arriveExpecting(kBytes);
      copyBulk(target, source, kBytes, loaded, cachePolicy(true));
    } else {
      for (int byte = 16 * thread_; byte < kBytes; byte += 16 * kFinishers) copyOrZero(target + byte, source + byte);
      loaded.arriveWhenCopiesLand();
    }
  }

  __device__ void saveRecentInputs(int slot) const {
    for (int index = thread_; index < kDeltaRecentRows * kDeltaParts * kSize / 8; index += kFinishers) {
      const int channel = index * 8 % kSize, part = index * 8 / kSize % kDeltaParts,
                row = index * 8 / kSize / kDeltaParts;
      const bf16* input =
          op_.inputOf(part).template row<bf16>(task_.run.firstRow + task_.run.rows - kDeltaRecentRows + row);
      *reinterpret_cast<Run<bf16, 8>*>(recentInput<kSize>(op_, slot, task_.head, row, part) + channel) =
          loadRun<8>(input + op_.columnOf(part, task_.head) + channel);
    }
  }

  __device__ void fetchGate(int chunk, int row, int span) {
    gates_[row][span] =
        *reinterpret_cast<const Pairs*>(addressOf(op_.gate, min(rowOf(chunk, row), task_.run.rows - 1), span));
  }

  __device__ void finish(int chunk, int row, const Pairs (&outputs)[kSpans]) {
    const bool silu = op_.gateActivation == DeltaOp::silu;
    float2 squares = {};
#pragma unroll
    for (int i = 0; i < 4 * kSpans; i++) {
      const float2 pair = unpackPair(outputs[i / 4][i % 4]);
      squares.x += pair.x * pair.x, squares.y += pair.y * pair.y;
    }
    const float inverse = rsqrtf(reduceLanes<4>(squares.x + squares.y, Sum{}) / (32 * kSpans) + op_.norm.epsilon);
#pragma unroll
    for (int span = 0; span < kSpans; span++) {
      Run<float, 8> values = loadRun<8>(shared_.gains + channelOf(span));
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float2 output = unpackPair(outputs[span][i]), gate = unpackPair(gates_[row][span][i]);
        values[2 * i] *= output.x * inverse * quickGate(gate.x, silu);
        values[2 * i + 1] *= output.y * inverse * quickGate(gate.y, silu);
      }
      fetchGate(chunk + 1, row, span);
      if (rowOf(chunk, row) < task_.run.rows) storeRun(addressOf(op_.output, rowOf(chunk, row), span), values);
    }
  }

  const Task<kSize>& task_;
  const DeltaOp& op_ = task_.op;
  Shared<kSize>& shared_ = task_.shared;
  const int thread_ = threadIdx.x - kScanners<kSize>, lane_ = thread_ % kWarp;
  Pairs gates_[kRows][kSpans];  // fetched a chunk ahead
};

template <int kSize, bool kHopper>
__global__ void __launch_bounds__(kScanners<kSize> + kFinishers, 1)
    scan(const __grid_constant__ ChunkBatch batch, int stages) {
  const Task<kSize> task{batch, *reinterpret_cast<Shared<kSize>*>(dynamicSharedMemory()), stages};
  letNextKernelStart();
  if (threadIdx.x < stages) {
    task.shared.loaded[threadIdx.x].initialize(kHopper ? 1 : kFinishers);
    task.shared.scanned[threadIdx.x].initialize(kScanners<kSize> / kWarp);
  }
  __syncthreads();
  if (uniform(threadIdx.x) < kScanners<kSize>) {
    if constexpr (kHopper) growRegisters<184>();
    scanChunks<kSize, std::conditional_t<kHopper, WarpgroupProducts, WarpProducts>>(task);
  } else {
    if constexpr (kHopper) shrinkRegisters<136>();
    Finisher<kSize, kHopper>(task).run();
  }
}

}  // namespace

ChunkLaunch compileChunkScan(Context& context, const DeltaOp& op) {
  return withDeltaHeadSize(op, [&]<int kSize>() -> ChunkLaunch {
    constexpr bool kFillsWarpgroups = kSize == 128;
    const auto kernel = context.load(context.hopper ? scan<kSize, kFillsWarpgroups> : scan<kSize, false>);
    int stages = kMostStages;
    while (Shared<kSize>::bytes(stages) > context.sharedBytesPerBlock) stages--;
    return [=, &context](const ChunkBatch& batch) {
      const Grid grid{dim3(batch.op.heads, batch.runCount), kScanners<kSize> + kFinishers,
                      Shared<kSize>::bytes(stages)};
      context.launch(kernel, grid, batch, stages);
    };
  });
}

}  // namespace octavo::cuda
