// The packed step of src/program/step-layout.ts, which documents each field.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace octavo {

constexpr int kMaxTopLogprobs = 20;
constexpr int kMaxStepsInFlight = 3;
constexpr int kFailedToken = -1;
constexpr int kNoState = -1;
constexpr int kMaxDrafts = 7;
constexpr int kMaxSavedStates = kMaxDrafts + 1;

struct Sequence {
  int32_t slot, firstRow, rowCount, position, blocks;
  int32_t newTokens, newTokenPosition, newTokenCount, promptLength;
  float temperature, topP, minP, repetitionPenalty, presencePenalty, frequencyPenalty;
  int32_t topK;
  uint32_t seedLow, seedHigh;
  int32_t biases, biasCount, allowed, allowedCount, mask;
  int32_t state, savedStates, savedStateCount;
  int32_t draftCount, pendingDrafts, earlierStates, scratchState;

  OCTAVO_SHARED int positionOf(int row) const { return position + row - firstRow; }
  OCTAVO_SHARED bool adjustsValues() const {
    return biasCount > 0 || allowedCount > 0 || repetitionPenalty != 1 || presencePenalty != 0 || frequencyPenalty != 0;
  }
  OCTAVO_SHARED bool adjustsLogits() const { return mask != 0 || adjustsValues(); }
};

struct Output {
  int32_t row, draws, topCount;
};

struct TokenValue {
  int32_t token;
  float value;
};

struct Result {
  int32_t token;
  float logprob;
  int32_t rank;
  TokenValue top[kMaxTopLogprobs];
  int32_t accepted, match;
};

// The header. It is only ever used in place, with the rest of the step behind it.
struct Step {
  int32_t words, tokens, sequences, outputs, rowSequences, outputRecords, lateWords, reserved;

  template <typename T = int32_t>
  OCTAVO_SHARED const T* at(int offset) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const int32_t*>(this) + offset);
  }
  OCTAVO_SHARED const Sequence& sequence(int index) const { return reinterpret_cast<const Sequence*>(this + 1)[index]; }
  OCTAVO_SHARED const Sequence& sequenceOfRow(int row) const { return sequence(at(rowSequences)[row]); }
  OCTAVO_SHARED const Output& output(int index) const { return at<Output>(outputRecords)[index]; }
  OCTAVO_SHARED bool masksOut(const Sequence& sequence, int token) const {
    return sequence.mask != 0 && !(at<uint32_t>(sequence.mask)[token / 32] >> token % 32 & 1);
  }
  OCTAVO_SHARED int rowsOf(Extent extent) const { return extent == Extent::tokens ? tokens : outputs; }
};

struct StepLimits {
  int tokens, sequences, outputs, words;
  int inFlight = kMaxStepsInFlight;
};

}  // namespace octavo
