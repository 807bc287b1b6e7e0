// A block carries one head's state through a sequence's chunks. Each scanning warp holds 16 value channels of Sᵀ as
// the sums of a product, so every result is the next product's first operand, and warps exchange nothing.
#include "cuda/delta/core_product.cuh"
#include "cuda/delta/finisher.cuh"

namespace octavo::cuda {
namespace {

template <int kCount>
__device__ void packFragments(Fragment (&fragments)[kCount], const float (&sums)[2 * kCount][4]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) packFragment(fragments[i], sums + 2 * i);
  // Or the compiler moves the packing in among the products.
#pragma unroll
  for (int i = 0; i < 4 * kCount; i++) asm volatile("" : "+r"(fragments[i / 4][i % 4]));
}

// Shared memory's bandwidth bounds the scan, so one decay is read only once.
template <int kSize>
__device__ void decay(float (&state)[kSize / 8][4], const float* decays, bool byChannel) {
  if (byChannel) {
#pragma unroll
    for (int run = 0; run < kSize / 8; run++) {
      const auto pair = loadRun<2>(decays + 8 * run + threadIdx.x % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; i++) state[run][i] *= pair[i % 2];
    }
  } else {
    const float all = decays[0];
#pragma unroll
    for (int i = 0; i < kSize / 2; i++) state[i / 4][i % 4] *= all;
  }
}

template <int kSize>
__device__ void catchUp(float (&state)[kSize / 8][4], const Deferred<kSize>& deferred, int head, int warp) {
  const int lane = threadIdx.x % kWarp, count = deferred.countAt(deferred.age, head);
#pragma unroll 1
  for (const Update<kSize>* update = deferred.updates; update < deferred.updates + count; update++) {
    const float* changes = update->changes + warp * kFragmentSize + lane / 4;
    decay<kSize>(state, update->decays, true);
#pragma unroll
    for (int run = 0; run < kSize / 8; run++) {
      const auto keys = loadRun<2>(update->keys + 8 * run + lane % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; i++) state[run][i] = fmaf(keys[i % 2], changes[i / 2 * 8], state[run][i]);
    }
  }
}

template <int kSize, typename Products>
__device__ void scanChunk(float (&state)[kSize / 8][4], PreparedChunk<kSize>& chunk, int warp, bool byChannel) {
  float change[kChunkRows / 8][4], output[kChunkRows / 8][4] = {};
  Fragment before[kSize / kFragmentSize], changes[kChunkFragments], outputs[kChunkFragments];
  packFragments(before, state);
  decay<kSize>(state, chunk.decays, byChannel);
#pragma unroll
  for (int i = 0; i < kChunkFragments; i++) {
    const auto values = chunk.tile.values[warp][i][threadIdx.x % kWarp];
#pragma unroll
    for (int j = 0; j < 4; j++) reinterpret_cast<float2*>(change[2 * i + j / 2])[j % 2] = unpackPair(values[j]);
  }
  pin(change), pin(output), pin(state);
  Products::start(change, before, chunk.recall);
  Products::template await<0>(change);
  Products::start(output, before, chunk.queries);
  packFragments(changes, change);
  Products::start(output, changes, chunk.attention);
  Products::start(state, changes, chunk.keys);
  Products::template await<1>(output);
  packFragments(outputs, output);
#pragma unroll
  for (int i = 0; i < kChunkFragments; i++) {
    Products::storeTransposed(
        outputs[i], [&](int row, int half) { return &chunk.tile.output(row, 2 * warp + half) + i * kFragmentSize; });
  }
  Products::template await<0>(state);
}

template <int kSize, typename Products>
__device__ void scanChunks(const ScanTask<kSize>& task) {
  const int lane = threadIdx.x % kWarp, warp = uniform(threadIdx.x / kWarp);
  float state[kSize / 8][4] = {};
  const auto forEachValue = [&](int slot, auto body) {
    float* first = stateOf<kSize>(task.op, slot, task.head) + lane % 4 * 2 * kSize + warp * kFragmentSize + lane / 4;
#pragma unroll
    for (int i = 0; i < kSize / 2; i++) body(state[i / 4][i % 4], first[(i / 4 * 8 + i % 2) * kSize + i / 2 % 2 * 8]);
  };
  const int slot = task.sequence().state, savedSlot = task.savedSlot();
  if (slot >= 0) {
    forEachValue(slot, [](float& held, float& stored) { held = stored; });
    catchUp(state, Deferred<kSize>::of(task.op, slot, task.head), task.head, warp);
  }
  RingCursor cursor;
  for (int chunk = 0; chunk < task.chunks; chunk++, cursor.advance(task.stages)) {
    task.shared.loaded[cursor.stage].wait(cursor.parity);
    scanChunk<kSize, Products>(state, task.shared.stages[cursor.stage], warp, task.op.decaysByChannel());
    exposeToAsyncUnits();
    __syncwarp();
    if (lane == 0) task.shared.scanned[cursor.stage].arrive();
  }
  forEachValue(savedSlot, [](float& held, float& stored) { stored = held; });
}

template <int kSize, bool kHopper>
__global__ void __launch_bounds__(kScanners<kSize> + kFinishers<kHopper>, 1)
    scan(const __grid_constant__ ChunkBatch batch, int stages) {
  const ScanTask<kSize> task{batch, *reinterpret_cast<ScanRing<kSize>*>(dynamicSharedMemory()), stages};
  letNextKernelStart();
  if (threadIdx.x < stages) {
    task.shared.loaded[threadIdx.x].initialize(kHopper ? 1 : kFinishers<kHopper>);
    task.shared.scanned[threadIdx.x].initialize(kScanners<kSize> / kWarp);
  }
  __syncthreads();
  if (uniform(threadIdx.x) < kScanners<kSize>) {
    if constexpr (kHopper) growRegisters<176>();
    scanChunks<kSize, std::conditional_t<kHopper, WarpgroupProducts, WarpProducts>>(task);
  } else {
    if constexpr (kHopper) shrinkRegisters<80>();
    Finisher<kSize, kHopper>(task).run();
  }
}

}  // namespace

ChunkLaunch compileChunkScan(Context& context, const DeltaOp& op) {
  return withDeltaHeadSize(op, [&]<int kSize>() -> ChunkLaunch {
    const bool hopper = context.hopper && kSize == kWarpgroupScanSize;
    const auto kernel = context.load(hopper ? scan<kWarpgroupScanSize, true> : scan<kSize, false>);
    const int threads = kScanners<kSize> + (hopper ? kFinishers<true> : kFinishers<false>);
    int stages = kMostStages;
    while (ScanRing<kSize>::bytes(stages) > context.sharedBytesPerBlock) stages--;
    return [=, &context](const ChunkBatch& batch) {
      const Grid grid{dim3(batch.op.heads, batch.runCount), threads, ScanRing<kSize>::bytes(stages)};
      context.launch(kernel, grid, batch, stages);
    };
  });
}

}  // namespace octavo::cuda
