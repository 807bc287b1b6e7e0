// The chunked form. With G the running sum of a chunk's log decays, P(X)ij = Σd Xid · Kjd · e^(Gid − Gjd), and
// T = (I + diag(β) · strictLower(P(K)))⁻¹ · diag(β), a chunk of 64 rows does this to the state S before it:
//
//     D = T·V − T·(K ⊙ e^G) · S       O = (Q ⊙ e^G) · S + lower(P(Q)) · D       S ← e^Glast · S + (K ⊙ e^(Glast − G))ᵀ
//     · D
//
// prepare.cu works out all that does not depend on S, for every chunk at once. scan.cu then takes the chunks in order.
#pragma once

#include "cuda/delta/gates.cuh"
#include "cuda/delta/kernels.h"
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

// A chunk's rows for each value channel. A piece is what a lane has of one channel in four runs of sums.
template <int kSize>
struct ValueTile {
  static constexpr int kPieces = kChunkRows / 8;
  uint4 pieces[kSize][kPieces];

  __device__ uint4& at(int channel, int piece) { return pieces[channel][piece ^ (channel % 2 * 4 | channel / 8 % 4)]; }
  __device__ static int rowOf(int piece, int index) {
    return piece / 4 * 32 + index / 2 * 8 + piece % 4 * 2 + index % 2;
  }

  // A warp's 16 channels from `first` on.
  __device__ void store(int first, const Fragment (&fragments)[kChunkFragments]) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Fragment &left = fragments[i / 2 * 2], &right = fragments[i / 2 * 2 + 1];
      const int lower = i % 2;
      at(first + lower * 8 + lane / 4, i / 2 * 4 + lane % 4) = {left[lower], left[lower + 2], right[lower],
                                                                right[lower + 2]};
    }
  }

  __device__ void load(int first, float (&sums)[kChunkRows / 8][4]) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const auto pairs = reinterpret_cast<Run<uint32_t, 4>&>(at(first + i % 2 * 8 + lane / 4, i / 2 * 4 + lane % 4));
#pragma unroll
      for (int j = 0; j < 4; j++) reinterpret_cast<float2*>(sums[i / 2 * 4 + j])[i % 2] = unpackPair(pairs[j]);
    }
  }
};

// One head's chunk, in the same order in global and in shared memory.
template <int kSize>
struct alignas(128) PreparedChunk {
  ValueTile<kSize> values;                            // T·V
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
  void* prepared;  // [chunk, head]
  int runCount = 0;
  int chunkCount = 0;
  struct Run {
    int sequence, firstRow, rows, firstChunk;
  } runs[kMostRuns];

  template <int kSize>
  __device__ PreparedChunk<kSize>& chunk(int index, int head) const {
    return static_cast<PreparedChunk<kSize>*>(prepared)[index * op.heads + head];
  }
};

using ChunkLaunch = std::function<void(const ChunkBatch&)>;

ChunkLaunch compileChunkPreparation(Context& context, const DeltaOp& op);
ChunkLaunch compileChunkScan(Context& context, const DeltaOp& op);

}  // namespace octavo::cuda
