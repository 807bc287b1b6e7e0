// Allowed tokens, biases and penalties. Each block of a team adjusts the tokens that it owns.
#pragma once

#include "core/step.h"
#include "cuda/sample/team.cuh"

namespace octavo::cuda {

// `history` holds `length` tokens. `seen` is shared memory with a bit for each token that the block owns.
__device__ inline void adjustLogits(const Team& team, const Step& step, const Sequence& sequence,
                                    const int32_t* history, int length, const float* logits, float* adjusted,
                                    uint32_t* seen) {
  const auto forOwned = [&](int first, int end, auto tokenAt, auto visit) {
    for (int i = first + threadIdx.x; i < end; i += kTeamThreads) {
      if (team.owns(tokenAt(i))) visit(i, tokenAt(i));
    }
    __syncthreads();
  };
  const auto inHistory = [&](int i) { return history[i]; };
  const auto forDistinct = [&](int first, auto visit) {
    for (int i = threadIdx.x; i < team.bitWords(); i += kTeamThreads) seen[i] = 0;
    __syncthreads();
    forOwned(first, length, inHistory, [&](int, int token) {
      const uint32_t bit = 1u << token % 32;
      if (!(atomicOr(&seen[(token - team.firstToken) / 32], bit) & bit)) visit(token);
    });
  };

  team.forEach({logits},
               [&](int token, float logit) { adjusted[token] = sequence.allowedCount > 0 ? -INFINITY : logit; });
  __syncthreads();
  forOwned(
      0, sequence.allowedCount, [&](int i) { return step.at(sequence.allowed)[i]; },
      [&](int, int token) { adjusted[token] = logits[token]; });
  const TokenValue* biases = step.at<TokenValue>(sequence.biases);
  forOwned(
      0, sequence.biasCount, [&](int i) { return biases[i].token; },
      [&](int i, int token) { adjusted[token] += biases[i].value; });
  if (sequence.repetitionPenalty != 1) {
    forDistinct(0, [&](int token) {
      const float logit = adjusted[token];
      adjusted[token] = logit > 0 ? logit / sequence.repetitionPenalty : logit * sequence.repetitionPenalty;
    });
  }
  if (sequence.presencePenalty != 0) {
    forDistinct(sequence.promptLength, [&](int token) { adjusted[token] -= sequence.presencePenalty; });
  }
  if (sequence.frequencyPenalty != 0) {
    // Every addend is the same, so their order cannot change the sum.
    forOwned(sequence.promptLength, length, inHistory,
             [&](int, int token) { atomicAdd(&adjusted[token], -sequence.frequencyPenalty); });
  }
}

}  // namespace octavo::cuda
