// The warps of a scan that keep its ring of chunks full, and normalise, gate and store its outputs.
#pragma once

#include "cuda/delta/chunk.cuh"
#include "cuda/reduce.cuh"
#include "cuda/wgmma.cuh"

namespace octavo::cuda {

constexpr int kMostStages = 3;
constexpr int kFinishersBarrier = 1;

// Two warpgroups of finishers fit only where they can hand registers to the scanners.
template <bool kHopper>
constexpr int kFinishers = (kHopper ? 2 : 1) * kWarpgroup;

template <int kSize>
constexpr int kScanners = kSize / kFragmentSize * kWarp;

template <int kSize>
struct ScanRing {
  Barrier loaded[kMostStages], scanned[kMostStages];
  PreparedChunk<kSize> stages[kMostStages];

  static size_t bytes(int stages) { return sizeof(ScanRing) - (kMostStages - stages) * sizeof(PreparedChunk<kSize>); }
};

template <int kSize>
struct ScanTask {
  const ChunkBatch& batch;
  ScanRing<kSize>& shared;
  int stages;
  const DeltaOp& op = batch.op;
  const int head = blockIdx.x;
  const ChunkBatch::Run& run = batch.runs[blockIdx.y];
  const int chunks = ceilDivide(run.rows, kChunkRows);

  __device__ int itemOf(int chunk) const { return (run.firstChunk + chunk) * op.heads + head; }
  __device__ const Sequence& sequence() const { return batch.step->sequence(run.sequence); }
  __device__ int savedSlot() const { return savedSlotAfter(*batch.step, sequence(), run.rows - 1); }
};

// A thread has the same eight channels of several rows.
template <int kSize, bool kHopper>
class Finisher {
  static constexpr int kThreads = kFinishers<kHopper>;
  static constexpr int kPieces = kSize / 8;
  static constexpr int kRowsAtOnce = kThreads / kPieces, kRows = kChunkRows / kRowsAtOnce;
  using Pairs = Run<uint32_t, 4>;

 public:
  __device__ explicit Finisher(const ScanTask<kSize>& task) : task_(task) {}

  __device__ void run() {
    Pairs gains;
    storeRun(reinterpret_cast<bf16*>(&gains), loadRun<8>(op_.norm.weight.row<float>(0) + 8 * piece_));
    const int savedSlot = task_.savedSlot();
    if (!kHopper) awaitEarlierKernels();
    for (int chunk = 0; chunk < min(task_.stages, task_.chunks); chunk++) fill(chunk, chunk);
    // Once a chunk is prepared, all earlier kernels have ended.
    syncThreads(kFinishersBarrier, kThreads);
    fetchGates(0);
    saveRecentInputs(savedSlot);
    RingCursor cursor;
    for (int chunk = 0; chunk < task_.chunks; chunk++, cursor.advance(task_.stages)) {
      Pairs factors[kRows], outputs[kRows];
      if (op_.gateActivation == DeltaOp::silu) {
        openGates<true>(factors, gains);
      } else {
        openGates<false>(factors, gains);
      }
      fetchGates(chunk + 1);
      shared_.scanned[cursor.stage].wait(cursor.parity);
      const uint4* first = &shared_.stages[cursor.stage].tile.output(row_, piece_);
#pragma unroll
      for (int i = 0; i < kRows; i++) outputs[i] = reinterpret_cast<const Pairs&>(first[i * kRowsAtOnce]);
      // A barrier does not hold the copy engine back until loads have been served. Using them does.
      const auto squares = sumSquares(outputs);
      syncThreads(kFinishersBarrier, kThreads);
      if (chunk + task_.stages < task_.chunks) fill(cursor.stage, chunk + task_.stages);
      finish(chunk, outputs, squares, factors);
    }
    // By now every scanner has read the age that this may replace.
    if (thread_ == 0) Deferred<kSize>::of(op_, task_.savedSlot(), task_.head).age = 0;
    awaitEarlierKernels();
  }

 private:
  __device__ bf16* addressOf(const Tensor& tensor, int chunk) const {
    return tensor.row<bf16>(task_.run.firstRow + chunk * kChunkRows + row_) + task_.head * kSize + 8 * piece_;
  }
  __device__ bool isLive(int chunk, int i) const { return i * kRowsAtOnce < rowsFromOwn_ - chunk * kChunkRows; }

  // A warp looks at many marks at once, so that it seldom has to look.
  __device__ void awaitPrepared(int chunk) {
    if (chunk < preparedChunks_) return;
    while (chunk == preparedChunks_) {
      const bool prepared = chunk + thread_ < task_.chunks && task_.batch.isPrepared(task_.itemOf(chunk + thread_));
      preparedChunks_ += __clz(__brev(~__ballot_sync(kAllLanes, prepared)));
    }
    __syncwarp();
    HOPPER_ASM("fence.proxy.async.global;" :: : "memory");
  }

  __device__ void fill(int stage, int chunk) {
    constexpr int kBytes = sizeof(PreparedChunk<kSize>);
    const auto* source = reinterpret_cast<const char*>(&task_.batch.template chunk<kSize>(task_.itemOf(chunk)));
    const uint32_t target = sharedAddress(&shared_.stages[stage]);
    Barrier& loaded = shared_.loaded[stage];
    if constexpr (kHopper) {
      if (thread_ >= kWarp) return;
      awaitPrepared(chunk);
      if (thread_ != 0) return;
      loaded.arriveExpecting(kBytes);
      copyBulk(target, source, kBytes, loaded, cachePolicy(true));
    } else {
      for (int byte = 16 * thread_; byte < kBytes; byte += 16 * kThreads) copyOrZero(target + byte, source + byte);
      loaded.arriveWhenCopiesLand();
    }
  }

  __device__ void saveRecentInputs(int slot) const {
    for (int index = thread_; index < kDeltaRecentRows * kDeltaParts * kSize / 8; index += kThreads) {
      const int channel = index * 8 % kSize, part = index * 8 / kSize % kDeltaParts,
                row = index * 8 / kSize / kDeltaParts;
      const bf16* input =
          op_.inputOf(part).template row<bf16>(task_.run.firstRow + task_.run.rows - kDeltaRecentRows + row);
      *reinterpret_cast<Run<bf16, 8>*>(recentInput<kSize>(op_, slot, task_.head, row, part) + channel) =
          loadRun<8>(input + op_.columnOf(part, task_.head) + channel);
    }
  }

  __device__ void fetchGates(int chunk) {
    const bf16* first = addressOf(op_.gate, chunk);
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      if (isLive(chunk, i))
        reinterpret_cast<uint4&>(gates_[i]) =
            __ldcs(reinterpret_cast<const uint4*>(first + i * kRowsAtOnce * op_.gate.stride));
    }
    // Between them, the threads of a row ask for all the rows of a later chunk.
    const int row = piece_ % kRows;
    if (isLive(chunk + 2, row)) prefetchToL2(first + (2 * kChunkRows + row * kRowsAtOnce) * op_.gate.stride);
  }

  // The gates' activations times the norm's gains.
  template <bool kSilu>
  __device__ void openGates(Pairs (&factors)[kRows], const Pairs& gains) const {
#pragma unroll
    for (int i = 0; i < 4 * kRows; i++) {
      const int row = i / 4, pair = i % 4;
      const float2 halves = unpackPair(multiplyPairs(gates_[row][pair], packPair(0.5f, 0.5f)));
      factors[row][pair] =
          multiplyPairs(gains[pair], packPair(gateOfTwice<kSilu>(halves.x), gateOfTwice<kSilu>(halves.y)));
    }
  }

  __device__ static Run<float, kRows> sumSquares(const Pairs (&outputs)[kRows]) {
    Run<float, kRows> squares = {};
#pragma unroll
    for (int i = 0; i < 4 * kRows; i++) {
      const float2 pair = unpackPair(outputs[i / 4][i % 4]);
      squares[i / 4] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares[i / 4]));
    }
    return reduceLanes<kPieces>(squares, [](Run<float, kRows> own, const Run<float, kRows>& other) {
#pragma unroll
      for (int i = 0; i < kRows; i++) own[i] += other[i];
      return own;
    });
  }

  __device__ void finish(int chunk, const Pairs (&outputs)[kRows], const Run<float, kRows>& squares,
                         const Pairs (&factors)[kRows]) const {
    bf16* const first = addressOf(op_.output, chunk);
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      const float inverse = rsqrtf(squares[i] / kSize + op_.norm.epsilon);
      Pairs results;
#pragma unroll
      for (int j = 0; j < 4; j++)
        results[j] = multiplyPairs(multiplyPairs(outputs[i][j], packPair(inverse, inverse)), factors[i][j]);
      if (isLive(chunk, i))
        __stcs(reinterpret_cast<uint4*>(first + i * kRowsAtOnce * op_.output.stride),
               reinterpret_cast<uint4&>(results));
    }
  }

  const ScanTask<kSize>& task_;
  const DeltaOp& op_ = task_.op;
  ScanRing<kSize>& shared_ = task_.shared;
  const unsigned thread_ = threadIdx.x - kScanners<kSize>;
  const int row_ = thread_ / kPieces, piece_ = thread_ % kPieces;
  Pairs gates_[kRows] = {};  // fetched a chunk ahead
  const int rowsFromOwn_ = task_.run.rows - row_;
  int preparedChunks_ = 0;
};

}  // namespace octavo::cuda
