// Draws or scores one token for each output, and writes the result straight to host memory.
#include "core/noise.h"
#include "core/ops/sample.h"
#include "cuda/context.h"
#include "cuda/sample/adjust.cuh"
#include "cuda/sample/cutoff.cuh"

namespace octavo::cuda {
namespace {

struct Candidate {
  float value = -INFINITY;
  int token = INT32_MAX;

  __device__ bool beats(const Candidate& other) const {
    return value > other.value || (value == other.value && token < other.token);
  }
  __device__ void consider(const Candidate& other) {
    if (other.beats(*this)) *this = other;
  }
  struct Better {
    __device__ Candidate operator()(Candidate a, Candidate b) const { return a.beats(b) ? a : b; }
  };
};

// This thread's best. NaN counts as +Infinity, so that a broken row always shows.
__device__ Candidate bestOf(const Team& team, Logits logits) {
  Candidate best;
  team.forEach(logits, [&](int token, float logit) { best.consider({fminf(logit, INFINITY), token}); });
  return best;
}

struct Leaders {
  Candidate overall, permitted;

  struct Better {
    __device__ Leaders operator()(Leaders a, Leaders b) const {
      return {Candidate::Better{}(a.overall, b.overall), Candidate::Better{}(a.permitted, b.permitted)};
    }
  };
};

// This thread's best with and without the mask, in one pass: the whole step waits for its slowest row.
__device__ Leaders leadersOf(const Team& team, const float* logits, const uint32_t* mask) {
  if (!mask) {
    const Candidate best = bestOf(team, {logits});
    return {best, best};
  }
  __syncthreads();
  Leaders leaders;
  team.forEach({logits}, [&](int token, float logit) {
    const Candidate candidate{fminf(logit, INFINITY), token};
    leaders.overall.consider(candidate);
    if (mask[(token - team.firstToken) / 32] >> token % 32 & 1) leaders.permitted.consider(candidate);
  });
  return leaders;
}

__device__ int draw(Team& team, const Sequence& sequence, int position, Logits logits, Candidate best) {
  if (!isfinite(best.value)) return kFailedToken;
  if (sequence.temperature == 0) return best.token;
  const Distance distance{best.value, fminf(1 / sequence.temperature, 3e38f)};
  int limit = kSteps - 1;
  if (sequence.minP > 0) limit = min(limit, static_cast<int>(-logf(sequence.minP) * (kSteps / kFarthest)));
#pragma unroll 1
  for (int byMass = 0; byMass < 2; byMass++) {
    if (byMass ? sequence.topP >= 1 : sequence.topK <= 0) continue;
    limit = findCutoff(team, logits, distance, limit, byMass ? sequence.topP : sequence.topK, byMass);
  }
  const Noise noise(sequence, position);
  // The best logit always survives the cuts, so its score is one to beat, and most tokens plainly cannot.
  Candidate winner{noise(best.token), best.token};
  team.forEach(logits, [&](int token, float logit) {
    constexpr float kLogError = 1e-3f;
    if (distance.steps(logit) > limit || kLogError - __logf(noise.uniform(token)) - distance.nats(logit) < winner.value)
      return;
    winner.consider({noise(token) - distance.nats(logit), token});
  });
  return team.reduce(winner, Candidate::Better{}).token;
}

__device__ void reportLogprobs(Team& team, const float* logits, int token, Candidate mine, Candidate best, int topCount,
                               Result& result) {
  const float chosen = logits[token];
  float2 sums{};  // mass, and tokens likelier than the chosen one
  team.forEach({logits}, [&](int, float logit) { sums.x += __expf(logit - best.value), sums.y += logit > chosen; });
  sums = team.reduce(sums, Sum{});
  const float largest = best.value, logMass = logf(sums.x);
  if (team.leads()) result.logprob = chosen - largest - logMass, result.rank = 1 + static_cast<int>(sums.y);

  for (int place = 0; place < topCount; place++) {
    if (place > 0) {
      // Only the thread that held the last winner has to look again.
      if (mine.token == best.token) {
        mine = {};
        team.forEach({logits}, [&](int other, float logit) {
          if (best.beats({logit, other})) mine.consider({logit, other});
        });
      }
      best = team.reduce(mine, Candidate::Better{});
    }
    if (team.leads()) result.top[place] = {best.token, best.value - largest - logMass};
  }
}

__global__ void __launch_bounds__(kTeamThreads)
    sample(SampleOp op, const Step* step, const StepPlan* plan, float* adjustedRows, int teamSize) {
  extern __shared__ uint32_t bits[];  // the block's part of the mask, then as many for adjustLogits
  const int index = blockIdx.x / teamSize;
  if (index >= step->outputs) return awaitEarlierKernels();
  const Output output = step->output(index);
  const Sequence sequence = step->sequenceOfRow(output.row);
  const int position = sequence.positionOf(output.row);
  int32_t* history = op.history.row<int32_t>(sequence.slot);
  Result& result = plan->results[index];
  const float* logits = op.logits.row<float>(index);
  Team team(teamSize, op.vocabulary);
  const uint32_t* mask = sequence.mask != 0 ? bits : nullptr;
  if (mask) {
    const uint32_t* words = plan->lateWords + (sequence.mask - step->words) + team.firstToken / 32;
    for (int i = threadIdx.x; i < team.bitWords(); i += kTeamThreads) bits[i] = words[i];
  }
  awaitEarlierKernels();
  letNextKernelStart();

  const Leaders mine = leadersOf(team, logits, mask), leaders = team.reduce(mine, Leaders::Better{});
  const Candidate best = leaders.overall;
  int token = kFailedToken;
  if (isfinite(best.value) && !output.draws) {
    token = history[position + 1];
  } else if (isfinite(best.value)) {
    const bool adjusts = sequence.adjustsValues();
    float* adjusted = adjustedRows + static_cast<size_t>(index) * op.logits.stride;
    if (adjusts) adjustLogits(team, *step, sequence, history, position + 1, logits, adjusted, bits + team.bitWords());
    const Logits drawn{adjusts ? adjusted : logits, mask};
    token = draw(team, sequence, position, drawn,
                 adjusts ? team.reduce(bestOf(team, drawn), Candidate::Better{}) : leaders.permitted);
  }
  if (team.leads()) {
    result.token = token;
    result.accepted = output.draws && judgeDraft(sequence, output.row, token, history, plan->verdicts);
    result.match = 0;
    if (output.draws && position + 1 < op.history.columns) history[position + 1] = max(token, 0);
  }
  if (token != kFailedToken && output.topCount >= 0)
    reportLogprobs(team, logits, token, mine.overall, best, output.topCount, result);
  if (team.size > 1) meetCluster();  // others may still read this block's shared memory
}

}  // namespace

Launch compile(Context& context, const SampleOp& op) {
  require(op.vocabulary < 1 << 19, "the vocabulary must be smaller than 524288");
  const Allocation adjusted =
      context.scratch(Scratch::adjustedLogits, size_t(op.logits.rows) * op.logits.stride * sizeof(float));
  context.load(sample);
  return [&context, op, adjusted](const StepShape& shape) {
    if (shape.outputs == 0) return;
    // Even with many outputs a row has two blocks, so that the rows in progress fit in L2 for every pass.
    const int fittedSize = shape.outputs <= 12 ? kLargestTeam : shape.outputs <= 32 ? 4 : 2;
    // The size of a team sets the order of its sums.
    const int teamSize = !context.hopper ? 1 : context.deterministic ? 4 : fittedSize;
    const size_t bitBytes = 2 * (op.vocabulary / teamSize / 32 + 2) * sizeof(uint32_t);
    context.launch(sample, {dim3(shape.outputs * teamSize), kTeamThreads, bitBytes, teamSize}, op, context.step,
                   context.plan, static_cast<float*>(adjusted.get()), teamSize);
  };
}

}  // namespace octavo::cuda
