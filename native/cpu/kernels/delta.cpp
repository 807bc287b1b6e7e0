// A task is one head of one sequence. Every row takes the same arithmetic, wherever a step starts or ends.
#include "core/ops/delta.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

// Rows that pass over a strip of the state's columns while it stays in the nearest cache.
constexpr int kTileRows = 32;

Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

// max(x, 0) + log(1 + e^-|x|), with the logarithm as twice an inverse hyperbolic tangent.
Floats softplus(Floats x) {
  const Floats small = exponential(-absolute(x)), ratio = small / (small + 2);
  const Floats series = polynomial(ratio * ratio, 1.f / 13, 1.f / 11, 1.f / 9, 1.f / 7, 1.f / 5, 1.f / 3, 1.f);
  return multiplyAdd(2 * ratio, series, larger(Floats{}, x));
}

template <int kSize>
class Head {
  static constexpr int kStripVectors = std::min(kSize / kLanes, 4);
  static constexpr int kStripColumns = kStripVectors * kLanes;

  struct Row {
    float parts[kDeltaParts][kSize];  // the value's place then takes the output
    float decays[kSize];
    float decayedKey[kSize];
    alignas(kCacheLine) float beta;
  };

  // Columns of a state.
  struct Strip {
    float* data;
    int stride;
  };

 public:
  struct Memory {
    float state[kSize * kSize];  // strip after strip
    float window[kDeltaRecentRows + kTileRows][kDeltaParts][kSize];
    Row rows[kTileRows];
  };

  Head(const DeltaOp& op, const Step& step, const Sequence& sequence, int head, Memory& memory)
      : op_(op), step_(step), sequence_(sequence), head_(head), memory_(memory) {}

  void run() {
    if (sequence_.state < 0) {
      std::memset(memory_.state, 0, sizeof memory_.state);
      std::memset(memory_.window, 0, kRecent * sizeof(float));
    } else {
      widenRow(op_.recentInputs.dtype, recentInputs(sequence_.state), memory_.window[0][0], kRecent);
    }
    for (int first = 0; first < sequence_.rowCount; first += kTileRows) {
      const int count = std::min(kTileRows, sequence_.rowCount - first);
      for (int i = 0; i < count; ++i) prepare(first + i, i);
      for (int column = 0; column < kSize; column += kStripColumns) {
        for (int i = 0; i < count; ++i) {
          advance(memory_.rows[i], column, stripAfter(first + i - 1, column), stripAfter(first + i, column));
        }
      }
      for (int i = 0; i < count; ++i) finish(first + i, memory_.rows[i]);
      std::memmove(memory_.window[0], memory_.window[count], kRecent * sizeof(float));
    }
  }

 private:
  static constexpr int kRecent = kDeltaRecentRows * kDeltaParts * kSize;

  // Rows count from the sequence's first in the step. Negative means none.
  int slotAfter(int row) const { return row < 0 ? sequence_.state : savedSlotAfter(step_, sequence_, row); }
  char* recentInputs(int slot) const { return addressOf(op_.recentInputs, slot, head_ * kRecent); }

  Strip stripAfter(int row, int column) const {
    const int slot = slotAfter(row);
    if (slot < 0) return {memory_.state + column * kSize, kStripColumns};
    return {op_.states.row<float>(slot) + head_ * kSize * kSize + column, kSize};
  }

  void read(const Tensor& tensor, int row, int column, float* target, int count = kSize) const {
    widenRow(tensor.dtype, addressOf(tensor, sequence_.firstRow + row, column), target, count);
  }

  void convolve(int row, int index, int part) {
    read(op_.inputOf(part), row, op_.columnOf(part, head_), memory_.window[kDeltaRecentRows + index][part]);
    float* values = memory_.rows[index].parts[part];
    Floats squares = {};
    for (int i = 0; i < kSize; i += kLanes) {
      Floats sum = {};
      for (int tap = 0; tap < kDeltaTaps; ++tap) {
        const Floats weights = load(op_.convolution.row<float>(tap) + op_.channelOf(part, head_) + i);
        sum = multiplyAdd(weights, load(memory_.window[index + tap][part] + i), sum);
      }
      sum *= sigmoid(sum);
      squares = multiplyAdd(sum, sum, squares);
      store(values + i, sum);
    }
    if (part == kDeltaValue) return;
    divideRow(values, kSize,
              std::sqrt((sumOfLanes(squares) + kDeltaLengthEpsilon) * (part == kDeltaQuery ? kSize : 1)));
  }

  void prepare(int row, int index) {
    for (int part = 0; part < kDeltaParts; ++part) convolve(row, index, part);
    if (const int slot = slotAfter(row); slot >= 0) {
      narrowRow(op_.recentInputs.dtype, memory_.window[index + 1][0], recentInputs(slot), kRecent);
    }
    Row& prepared = memory_.rows[index];
    float raw[kSize];
    read(op_.beta, row, head_, raw, 1);
    prepared.beta = sigmoid(load(raw))[0];

    const int gates = op_.decaysByChannel() ? kSize : 1;
    const Floats rate = exponential(splat(op_.decayLog.row<float>(0)[head_]));
    read(op_.decay, row, head_ * gates, raw, gates);
    for (int i = 0; i < gates; i += kLanes) {
      const Floats bias = loadSome(op_.decayBias.row<float>(0) + head_ * gates + i, gates);
      store(prepared.decays + i, exponential(-rate * softplus(load(raw + i) + bias)));
    }
    std::fill(prepared.decays + gates, prepared.decays + kSize, prepared.decays[0]);
    for (int i = 0; i < kSize; ++i) prepared.decayedKey[i] = prepared.decays[i] * prepared.parts[kDeltaKey][i];
  }

  // `before` may be `after`.
  static void advance(Row& row, int column, Strip before, Strip after) {
    float* const values = row.parts[kDeltaValue] + column;
    Floats recalled[2][kStripVectors] = {};  // two chains of sums hide the latency of each
    for (int key = 0; key < kSize; key += 2) {
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kStripVectors; ++i) {
        const int chain = i / kStripVectors, vector = i % kStripVectors;
        const Floats state = load(before.data + (key + chain) * before.stride + vector * kLanes);
        recalled[chain][vector] = multiplyAdd(state, splat(row.decayedKey[key + chain]), recalled[chain][vector]);
      }
    }
    Floats change[kStripVectors], output[kStripVectors] = {};
#pragma GCC unroll 4
    for (int i = 0; i < kStripVectors; ++i) {
      change[i] = row.beta * (load(values + i * kLanes) - (recalled[0][i] + recalled[1][i]));
    }
    for (int key = 0; key < kSize; ++key) {
      const Floats decay = splat(row.decays[key]), written = splat(row.parts[kDeltaKey][key]);
      const Floats query = splat(row.parts[kDeltaQuery][key]);
#pragma GCC unroll 4
      for (int i = 0; i < kStripVectors; ++i) {
        const Floats state =
            multiplyAdd(written, change[i], decay * load(before.data + key * before.stride + i * kLanes));
        store(after.data + key * after.stride + i * kLanes, state);
        output[i] = multiplyAdd(state, query, output[i]);
      }
    }
    std::memcpy(values, output, sizeof output);
  }

  void finish(int row, Row& prepared) const {
    float* const output = prepared.parts[kDeltaValue];
    normalizeRow(output, kSize, op_.norm);
    float gates[kSize];
    read(op_.gate, row, head_ * kSize, gates);
    for (int i = 0; i < kSize; i += kLanes) {
      const Floats gate = load(gates + i), open = sigmoid(gate);
      store(output + i, load(output + i) * (op_.gateActivation == DeltaOp::silu ? gate * open : open));
    }
    narrowRow(op_.output.dtype, output, addressOf(op_.output, sequence_.firstRow + row, head_ * kSize), kSize);
  }

  const DeltaOp& op_;
  const Step& step_;
  const Sequence& sequence_;
  const int head_;
  Memory& memory_;
};

}  // namespace

Kernel compile(const DeltaOp& op, Workspace& workspace) {
  return withDeltaHeadSize(op, [&]<int kSize>() -> Kernel {
    using Memory = typename Head<kSize>::Memory;
    workspace.local.reserve(sizeof(Memory));
    return [op, &workspace](const Step& step) {
      // By head first, so that each thread's run of tasks has its share of the long sequences.
      workspace.pool.forEach(op.heads * step.sequences, [&](int task, int thread) {
        Memory& memory = *workspace.local.as<Memory>(thread);
        Head<kSize>(op, step, step.sequence(task % step.sequences), task / step.sequences, memory).run();
      });
    };
  });
}

}  // namespace octavo::cpu::OCTAVO_ISA
