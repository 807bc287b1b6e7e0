// One head's chunk in shared memory: its convolved queries, keys and values, its betas, and its summed log decays.
#pragma once

#include "cuda/delta/chunk.cuh"
#include "cuda/reduce.cuh"

namespace octavo::cuda {

// A team prepares one chunk at a time. A block has as many teams as fit.
constexpr int kTeamWarps = 8;
constexpr int kTeamThreads = kTeamWarps * kWarp;

__device__ inline unsigned teamThread() { return threadIdx.x % kTeamThreads; }
__device__ inline void syncTeam() { syncThreads(1 + threadIdx.x / kTeamThreads, kTeamThreads); }

struct ChunkPlace {
  int head;
  int firstRow;
  int rows;        // those after them get no beta and no decay, and so change nothing
  bool continues;  // the rows before it are its sequence's
  int state;
};

// What the team's last warp holds, of two rows a lane, while the rest of a chunk is on its way.
struct RowGates {
  uint16_t betas[2], decays[2];
  float bias, decayLog;
};

// With kFetchesAhead the raw inputs have room of their own, and the next chunk's can arrive while this one is in use.
template <int kSize, bool kByChannel, bool kFetchesAhead>
class ChunkInputs {
 public:
  // The whole team calls these two.
  __device__ RowGates fetch(const DeltaOp& op, const ChunkPlace& place) {
#pragma unroll
    for (int part = 0; part < kDeltaParts; part++) copyRaw(op, place, part);
    RowGates gates = {};
    if (!holdsGates()) return gates;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = place.firstRow + min(2 * int(threadIdx.x % kWarp) + i, place.rows - 1);
      gates.betas[i] = op.beta.row<uint16_t>(row)[place.head];
      if (!kByChannel) gates.decays[i] = op.decay.row<uint16_t>(row)[place.head];
    }
    if (!kByChannel)
      gates.bias = op.decayBias.row<float>(0)[place.head], gates.decayLog = op.decayLog.row<float>(0)[place.head];
    return gates;
  }

  __device__ void activate(const DeltaOp& op, const ChunkPlace& place, const RowGates& gates) {
    if constexpr (kByChannel) sumChannelDecays(op, place);
    awaitAllCopies();
    syncTeam();
    if (holdsGates()) activateGates(gates, place.rows);
#pragma unroll 1
    for (int part = 0; part < kDeltaParts; part++) convolve(part);
    syncTeam();
  }

  // Of an even channel and the next.
  __device__ float2 logDecays(int row, int channel) const {
    if constexpr (kByChannel) return reinterpret_cast<const float2&>(logDecays_[row][channel]);
    return {logDecays_[row][0], logDecays_[row][0]};
  }
  __device__ float logDecayAt(int row, int channel = 0) const { return logDecays_[row][kByChannel ? channel : 0]; }

  __device__ uint4 piece(int part, int row, int channel) const {
    return reinterpret_cast<const uint4&>(parts_[part][row][channel]);
  }

  __device__ void loadFragment(Fragment& fragment, int part, int row, int channel) const {
    const int lane = threadIdx.x % kWarp;
    loadMatrices(fragment, sharedAddress(&parts_[part][row + lane % 16][channel + lane / 16 * 8]));
  }
  // Its rows are channels.
  __device__ void loadTransposed(Fragment& fragment, int part, int row, int channel) const {
    const int lane = threadIdx.x % kWarp;
    loadMatricesTransposed(fragment,
                           sharedAddress(&parts_[part][row + lane / 16 * 8 + lane % 8][channel + (lane & 8)]));
  }

  float betas[kChunkRows];

 private:
  static constexpr int kPieces = kSize / 8;
  static constexpr int kRawRows = kDeltaRecentRows + kChunkRows;
  static constexpr int kThreadRows = 4;
  static constexpr int kPadded = kSize + 8;  // puts neighbouring rows in different banks
  static constexpr int kRawPitch = kFetchesAhead ? kSize : kPadded;

  __device__ static bool holdsGates() { return teamThread() / kWarp == kTeamWarps - 1; }
  __device__ bf16* raw(int part, int row, int channel) {
    return (kFetchesAhead ? raw_ : parts_[0][0]) + (part * kRawRows + row) * kRawPitch + channel;
  }

  __device__ void copyRaw(const DeltaOp& op, const ChunkPlace& place, int part) {
    const Tensor& input = op.inputOf(part);
    const int channel = teamThread() % kPieces * 8, row = teamThread() / kPieces;
    constexpr int kRowsAtOnce = kTeamThreads / kPieces;
    const bf16* first = input.row<bf16>(place.firstRow + row) + op.columnOf(part, place.head) + channel;
#pragma unroll
    for (int down = 0; down < kChunkRows; down += kRowsAtOnce) {
      if (kRowsAtOnce > kChunkRows && row >= kChunkRows) break;
      copyOrZero(sharedAddress(raw(part, kDeltaRecentRows + row + down, channel)), first + down * input.stride,
                 row + down < place.rows, cachePolicy(true));
    }
    if (const int tap = teamThread() / (kSize / 4), four = teamThread() % (kSize / 4); tap < kDeltaTaps) {
      copyOrZero(sharedAddress(&taps_[part][tap][four % 2][four / 2 * 4]),
                 op.convolution.row<float>(tap) + op.channelOf(part, place.head) + 4 * four);
    }
    if (row >= kDeltaRecentRows) return;
    const bf16* earlier = place.continues
                              ? first - kDeltaRecentRows * input.stride
                              : recentInput<kSize>(op, max(place.state, 0), place.head, row, part) + channel;
    copyOrZero(sharedAddress(raw(part, row, channel)), earlier, place.continues || place.state >= 0);
  }

  __device__ void activateGates(const RowGates& gates, int rows) {
    const int lane = threadIdx.x % kWarp;
    float own[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const bool live = 2 * lane + i < rows;
      betas[2 * lane + i] = live ? sigmoidOf(unpackPair(gates.betas[i]).x) : 0;
      own[i] = logDecay(live ? __expf(gates.decayLog) : 0, unpackPair(gates.decays[i]).x + gates.bias);
    }
    if (kByChannel) return;
    float sum = own[0] + own[1];
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    logDecays_[2 * lane][0] = sum - own[1];
    logDecays_[2 * lane + 1][0] = sum;
  }

  // A thread has two channels of a fragment's rows, and learns the sums of earlier fragments from their last rows.
  __device__ void sumChannelDecays(const DeltaOp& op, const ChunkPlace& place) {
    const int channel = teamThread() % (kSize / 2) * 2, first = teamThread() / (kSize / 2) * kFragmentSize;
    const bool works = first < kChunkRows;
    const auto at = [&](int row) -> float2& { return reinterpret_cast<float2&>(logDecays_[row][channel]); };
    float2 sums[kFragmentSize], earlier = {};
    if (works) {
      const int column = place.head * kSize + channel;
      const float rate = __expf(op.decayLog.row<float>(0)[place.head]);
      const auto bias = loadRun<2>(op.decayBias.row<float>(0) + column);
      float2 sum = {};
#pragma unroll
      for (int i = 0; i < kFragmentSize; i++) {
        const auto raw = loadRun<2>(op.decay.row<bf16>(place.firstRow + min(first + i, place.rows - 1)) + column);
        const float liveRate = first + i < place.rows ? rate : 0;
        sum.x += logDecay(liveRate, float(raw[0]) + bias[0]);
        sum.y += logDecay(liveRate, float(raw[1]) + bias[1]);
        sums[i] = sum;
      }
      at(first) = sum;
    }
    syncTeam();
    for (int row = 0; works && row < first; row += kFragmentSize) earlier = Sum{}(earlier, at(row));
    syncTeam();
    if (!works) return;
#pragma unroll
    for (int i = 0; i < kFragmentSize; i++) at(first + i) = Sum{}(earlier, sums[i]);
  }

  // A thread has eight channels of a few rows.
  __device__ void convolve(int part) {
    const int channel = teamThread() % kPieces * 8, first = teamThread() / kPieces * kThreadRows;
    const bool works = kPieces * kChunkRows / kThreadRows == kTeamThreads || first < kChunkRows;
    Run<float, 8> values[kThreadRows] = {};
    if (works) {
      Run<uint32_t, 4> rows[kDeltaRecentRows + kThreadRows];
#pragma unroll
      for (int row = 0; row < kDeltaRecentRows + kThreadRows; row++) {
        rows[row] = *reinterpret_cast<const Run<uint32_t, 4>*>(raw(part, first + row, channel));
      }
#pragma unroll
      for (int i = 0; i < 2 * kDeltaTaps; i++) {
        const int half = i / kDeltaTaps, tap = i % kDeltaTaps;
        const auto weights = loadRun<4>(&taps_[part][tap][half][channel / 2]);
#pragma unroll
        for (int j = 0; j < 2 * kThreadRows; j++) {
          const int row = j / 2, pair = 2 * half + j % 2;
          const float2 inputs = unpackPair(rows[row + tap][pair]);
          values[row][2 * pair] += weights[j % 2 * 2] * inputs.x;
          values[row][2 * pair + 1] += weights[j % 2 * 2 + 1] * inputs.y;
        }
      }
    }
    if (!kFetchesAhead) syncTeam();
    if (!works) return;
    float squares[kThreadRows] = {};
#pragma unroll
    for (int i = 0; i < 8 * kThreadRows; i++) values[i / 8][i % 8] = gateOfTwice<true>(values[i / 8][i % 8] / 2);
    if (part != kDeltaValue) {
#pragma unroll
      for (int i = 0; i < 8 * kThreadRows; i++) squares[i / 8] += values[i / 8][i % 8] * values[i / 8][i % 8];
#pragma unroll
      for (int row = 0; row < kThreadRows; row++) {
        const float factor = lengthFactor<kSize>(part, reduceLanes<kPieces>(squares[row], Sum{}));
#pragma unroll
        for (int i = 0; i < 8; i++) values[row][i] *= factor;
      }
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; row++) storeRun(&parts_[part][first + row][channel], values[row]);
  }

  alignas(16) bf16 parts_[kDeltaParts][kFetchesAhead ? kChunkRows : kRawRows][kPadded];
  alignas(16) bf16 raw_[kFetchesAhead ? kDeltaParts * kRawRows * kSize : 1];
  alignas(16) float taps_[kDeltaParts][kDeltaTaps][2][kSize / 2];  // by the halves of a thread's eight channels
  alignas(16) float logDecays_[kChunkRows][kByChannel ? kPadded : 1];
};

}  // namespace octavo::cuda
