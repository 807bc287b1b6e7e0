// The token with the best score, its noise less its distance, among those that the cuts keep.
#pragma once

#include "core/noise.h"
#include "cuda/sample/cutoff.cuh"

namespace octavo::cuda {

// In nats after temperature. No noise lifts a token from further down, and the mass there is below 1e-8.
constexpr float kFarthest = 32;

// Noise's own value to within 2e-5, with no branch and a quarter of the instructions.
__device__ inline float quickNoise(const Noise& noise, int token) {
  const auto quickLog = [](float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x * (1 / kLog2E);
  };
  const float u = noise.uniform(token), series = u * (1 + u * (0.5f + u * (1 / 3.f))), direct = -quickLog(1 - u);
  return -quickLog(u < 0x1p-5f ? series : direct);
}

struct Winner {
  static constexpr float kUnknown = -1;

  Candidate scored;
  float distance = 0;

  __device__ Winner ofWarp() const {
    const Candidate best = scored.ofWarp();
    const int lane = __ffs(__ballot_sync(kAllLanes, scored.token == best.token)) - 1;
    return {best, __shfl_sync(kAllLanes, distance, lane)};
  }
};

struct Contenders {
  Winner winner;
  float nextScore = -INFINITY;

  // If the winner lies beyond `farthest`, all that is known of its successor is a score that it cannot exceed.
  __device__ void narrow(float farthest) {
    if (winner.distance > farthest) winner.scored.value = nextScore, winner.distance = Winner::kUnknown;
  }
};

__device__ inline Contenders threadsContenders(const Team& team, Logits logits, Distance distance, float farthest,
                                               const Noise& noise) {
  Contenders best;
  team.eachRun<2>(logits, [&](int token, float4 run, float4) {
    if (distance(fmaxf(fmaxf(run.x, run.y), fmaxf(run.z, run.w))) > farthest) return;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float own = distance((&run.x)[i]), lifted = quickNoise(noise, token + i) - own;
      const float score = own <= farthest ? lifted : -INFINITY;
      best.nextScore = fmaxf(best.nextScore, fminf(score, best.winner.scored.value));
      if (score > best.winner.scored.value) best.winner = {{score, token + i}, own};
    }
  });
  return best;
}

// `mine` is the thread's best, and `best` the team's.
//
// Top-p needs no search for its cut. The winner over a wider set wins the kept set too, if it is in it. If it is not,
// then nothing as far down is, and the best of the rest is tried: 1 + ln(1 / p) rounds on average, at the most.
__device__ inline int draw(Team& team, const Sequence& sequence, int position, Logits logits, Candidate mine,
                           Candidate best) {
  if (!isfinite(best.value)) return kFailedToken;
  if (sequence.temperature == 0) return best.token;
  const Distance distance{best.value, fminf(1 / sequence.temperature, 3e38f)};
  float farthest = sequence.minP > 0 ? fminf(kFarthest, -logf(sequence.minP)) : kFarthest;
  if (sequence.topK > 0) {
    farthest = fminf(farthest, boundOnNearest(team, distance(mine.value), sequence.topK));
    farthest = keepNearest(team, logits, distance, farthest, sequence.topK);
  }
  const Noise noise(sequence, position);
  // From this far down, even a whole vocabulary weighs less than top-p leaves out.
  float contending = fminf(farthest, __logf(2.f * team.vocabulary / fmaxf(1 - sequence.topP, 0)));
  Contenders contenders;
#pragma unroll 1
  for (bool looks = true;;) {
    if (looks) contenders = threadsContenders(team, logits, distance, contending, noise);
    const Winner winner = team.reduce(contenders.winner);
    looks = winner.distance == Winner::kUnknown;
    if (looks) continue;
    if (sequence.topP >= 1 || winner.distance == 0) return winner.scored.token;

    Sums masses;  // of the tokens that the other cuts keep, and of those likelier than the winner
    team.forEach(logits, [&](int, float logit, float) {
      const float mass = fastExp2(-kLog2E * distance(logit));
      masses.add(distance(logit) <= farthest ? mass : 0, distance(logit) < winner.distance ? mass : 0);
    });
    masses = team.reduce(masses);
    if (masses.second < sequence.topP * masses.first) return winner.scored.token;
    contending = justUnder(winner.distance);
    contenders.narrow(contending);
  }
}

}  // namespace octavo::cuda
