// Allowed tokens, biases and penalties. Each block of a team adjusts the tokens that it owns.
#pragma once

#include "core/step.h"
#include "cuda/sample/team.cuh"

namespace octavo::cuda {

// Few tokens change, so the row is not copied: `changes` is a row of scratch memory that gets only their values.
// `history` holds `length` tokens. `mask` and `marks` each have room for a bit for every token that the block owns, and
// `mask` is filled if `logits` has it.
__device__ inline Logits adjustLogits(const Team& team, const Step& step, const Sequence& sequence,
                                      const int32_t* history, int length, Logits logits, float* changes, uint32_t* mask,
                                      uint32_t* marks) {
  const auto eachWord = [&](auto visit) {
    for (int i = threadIdx.x; i < team.bitWords(); i += kTeamThreads) visit(i);
    __syncthreads();
  };
  const auto eachOwned = [&](int first, int end, auto tokenAt, auto visit) {
    for (int i = first + threadIdx.x; i < end; i += kTeamThreads) {
      if (const int token = tokenAt(i); team.owns(token)) visit(i, token);
    }
    __syncthreads();
  };
  const auto clearMarks = [&] { eachWord([&](int i) { marks[i] = 0; }); };
  // Whether it was the first to.
  const auto mark = [&](int, int token) {
    const uint32_t bit = 1u << token % 32;
    return !(atomicOr(&marks[(token - team.firstToken) / 32], bit) & bit);
  };

  clearMarks();
  if (sequence.allowedCount > 0) {
    eachOwned(0, sequence.allowedCount, [&](int i) { return step.at(sequence.allowed)[i]; }, mark);
    eachWord([&](int i) { mask[i] = logits.mask ? mask[i] & marks[i] : marks[i], marks[i] = 0; });
    logits.mask = mask;
  }

  const TokenValue* biases = step.at<TokenValue>(sequence.biases);
  const auto biased = [&](int i) { return biases[i].token; };
  // An earlier row's draw may replace a rejected draft meanwhile, but then this row's is dropped.
  const auto inHistory = [&](int i) { return history[i]; };
  const bool repetition = sequence.repetitionPenalty != 1, presence = sequence.presencePenalty != 0,
             frequency = sequence.frequencyPenalty != 0;
  const int firstPenalized = repetition ? 0 : presence || frequency ? sequence.promptLength : length;
  eachOwned(firstPenalized, length, inHistory, [&](int, int token) { changes[token] = logits.values[token]; });
  eachOwned(0, sequence.biasCount, biased,
            [&](int i, int token) { changes[token] = logits.values[token] + biases[i].value; });
  if (repetition) {
    eachOwned(0, length, inHistory, [&](int i, int token) {
      if (!mark(i, token)) return;
      const float logit = __ldcg(changes + token);
      changes[token] = logit > 0 ? logit / sequence.repetitionPenalty : logit * sequence.repetitionPenalty;
    });
    clearMarks();
  }
  if (presence) {
    eachOwned(sequence.promptLength, length, inHistory, [&](int i, int token) {
      if (mark(i, token)) atomicAdd(changes + token, -sequence.presencePenalty);
    });
  }
  // Every addend is the same, so their order cannot change the sum.
  eachOwned(firstPenalized, length, inHistory, [&](int i, int token) {
    mark(i, token);
    if (frequency && i >= sequence.promptLength) atomicAdd(changes + token, -sequence.frequencyPenalty);
  });
  eachOwned(0, sequence.biasCount, biased, mark);
  logits.changed = marks, logits.changes = changes;
  return logits;
}

}  // namespace octavo::cuda
