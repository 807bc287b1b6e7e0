#pragma once

#include "cuda/linear/streamed/parameters.cuh"

namespace octavo::cuda::streamed {

constexpr int kWindowBytes = kStreamedRows * kTileRowBytes * sizeof(bf16);

// A multiplying warp's inputs. They arrive a window at a time, in loads that keep every lane busy, and are dealt out
// through shared memory. A window has kStreamedRows slots, and four lanes load each: every token for one round along
// K, or fewer tokens for several rounds.
template <typename Weight>
class InputWindow {
  using Tile = WeightTile<Weight>;
  static constexpr int kRoundColumns = kMultiplierWarps * Tile::kColumns;

 public:
  static constexpr int kLoadColumns = 32;  // from one of a lane's loads to the next
  // As bf16 pairs.
  using Chunks = Chunk[Tile::kParts];

  __device__ InputWindow(const Parameters& parameters, int warp, uint8_t* memory)
      : parameters_(parameters),
        memory_(memory),
        firstColumn_((lane() / 4 >> parameters.tokenBits) * kRoundColumns + warp * Tile::kColumns + lane() % 4 * 8),
        row_(parameters.op.input.row<bf16>(min(token(), parameters.rows - 1))),
        loadedAt_(warp * kWindowBytes + offsetOf(lane() / 4, lane() % 4)),
        operandsAt_(warp * kWindowBytes + offsetOf(token(), Tile::chunkOf(0))) {}

  __device__ int rounds() const { return kStreamedRows >> parameters_.tokenBits; }
  // Of the lane's first load, in the window that starts with this round.
  __device__ int column(int round) const { return firstColumn_ + round * kRoundColumns; }

  __device__ void request(int round) {
    const int room = token() < parameters_.rows ? parameters_.op.weight.columns - column(round) : 0;
    const auto* source = reinterpret_cast<const uint32_t*>(row_ + column(round));
#pragma unroll
    for (int i = 0; i < Tile::kParts; i++) {
      loaded[i] = {};
      if (i * kLoadColumns < room) loaded[i] = loadRun<4>(source + i * kLoadColumns / 2);
    }
  }

  // Replaces the window with what has been loaded.
  __device__ void deal() const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Tile::kParts; i++) chunkAt(loadedAt_ ^ offsetOf(0, 4 * i)) = loaded[i];
    __syncwarp();
  }

  // What the lane multiplies a round's tiles by: inputs of token lane / 4. The whole warp must call.
  __device__ void read(int round, Chunks& operands) const {
    const int at = operandsAt_ ^ offsetOf((round << parameters_.tokenBits) & kStreamedRows - 1, 0);
#pragma unroll
    for (int part = 0; part < Tile::kParts; part++) {
      operands[part] = chunkAt(at ^ offsetOf(0, Tile::chunkOf(part, 0)));
      Tile::arrange(operands[part]);
    }
  }

  Chunks loaded;

 private:
  __device__ int token() const { return lane() / 4 & (1 << parameters_.tokenBits) - 1; }
  __device__ Chunk& chunkAt(int offset) const { return *reinterpret_cast<Chunk*>(memory_ + offset); }

  // Keeps both the writes and the reads off each other's banks. Offsets combine by XOR.
  __device__ static int offsetOf(unsigned slot, unsigned chunk) {
    return (slot * 4 * Tile::kParts + (chunk ^ chunk / 4 ^ slot % 2 * 4)) * kChunkBytes;
  }

  const Parameters& parameters_;
  uint8_t* const memory_;
  const int firstColumn_;
  const bf16* const row_;
  const int loadedAt_, operandsAt_;
};

}  // namespace octavo::cuda::streamed
