// The chunked form. With G the running sum of a chunk's log decays, P(X)ij = Σd Xid · Kjd · e^(Gid − Gjd), and
// T = (I + diag(β) · strictLower(P(K)))⁻¹ · diag(β), a chunk of 64 rows does this to the state S before it:
//
//     D = T·V − T·(K ⊙ e^G) · S
//     O = (Q ⊙ e^G) · S + lower(P(Q)) · D
//     S ← e^Glast · S + (K ⊙ e^(Glast − G))ᵀ · D
//
// prepare.cu works out all that does not depend on S, for every chunk at once. scan.cu then takes the chunks in order.
// A scan fills few multiprocessors, so on Hopper it runs beside the preparation, and takes each chunk when it is ready.
#pragma once

#include "cuda/delta/gates.cuh"
#include "cuda/delta/kernels.h"
#include "cuda/delta/slot.cuh"
#include "cuda/ptx.cuh"

namespace octavo::cuda {

constexpr int kChunkRows = 64;
// A fragment is a warp's 16 × 16 matrix, as multiplyAdd's first operand.
constexpr int kFragmentSize = 16;
constexpr int kChunkFragments = kChunkRows / kFragmentSize;
using Fragment = uint32_t[4];

// From two neighbouring runs of a product's sums.
__device__ inline void packFragment(Fragment& fragment, const float (*sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i++) fragment[i] = packPair(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

// The second operand of a product, in bf16 cores of 8 × 8, which wgmma and ldmatrix both read with no swizzle.
// A core's rows run along the depth, or if transposed along the width.
template <int kDepth, int kWidth, bool kTransposed>
struct CoreTile {
  union Core {
    uint32_t pairs[kWarp];
    uint4 rows[8];
  } cores[kDepth / 8][kWidth / 8];
};

// The scan writes a chunk's outputs over its values. A warp's 16 channels take the same bytes in both.
template <int kSize>
union ValueTile {
  Run<uint32_t, 4> values[kSize / kFragmentSize][kChunkFragments][kWarp];  // fragments whose rows are channels
  uint4 outputs[kSize / 8][kChunkRows];

  // Eight channels of a row.
  __device__ uint4& output(int row, int piece) { return outputs[piece][row ^ piece % 8]; }
};

// One head's chunk, in the same order in global and in shared memory.
template <int kSize>
struct alignas(128) PreparedChunk {
  ValueTile<kSize> tile;                              // T·V
  CoreTile<kSize, kChunkRows, true> recall;           // −T·(K ⊙ e^G)
  CoreTile<kSize, kChunkRows, false> queries;         // Q ⊙ e^G
  CoreTile<kChunkRows, kChunkRows, false> attention;  // lower(P(Q))
  CoreTile<kChunkRows, kSize, true> keys;             // K ⊙ e^(Glast − G)
  float decays[kSize];                                // e^Glast
};

// The sequences of one pair of launches.
struct ChunkBatch {
  static constexpr int kMostRuns = 32;

  DeltaOp op;
  const Step* step;
  void* prepared;   // [chunk, head]
  uint64_t* marks;  // [chunk, head]: `mark` says that it is prepared
  uint64_t mark;    // no other batch has it
  int runCount = 0;
  int chunkCount = 0;
  struct Run {
    int sequence, firstRow, rows, firstChunk;
  } runs[kMostRuns];

  template <int kSize>
  __device__ PreparedChunk<kSize>& chunk(int item) const {
    return static_cast<PreparedChunk<kSize>*>(prepared)[item];
  }

  __device__ void markPrepared(int item) const {
    asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(marks + item), "l"(mark) : "memory");
  }
  __device__ bool isPrepared(int item) const {
    uint64_t seen;
    asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(seen) : "l"(marks + item) : "memory");
    return seen == mark;
  }
};

// The one head size that the warpgroup scan takes.
constexpr int kWarpgroupScanSize = 128;

using ChunkLaunch = std::function<void(const ChunkBatch&)>;

ChunkLaunch compileChunkPreparation(Context& context, const DeltaOp& op);
ChunkLaunch compileChunkScan(Context& context, const DeltaOp& op);

}  // namespace octavo::cuda
