// Draws or scores one token for each output, and writes the result straight to host memory.
#include "core/ops/sample.h"
#include "cuda/context.h"
#include "cuda/sample/adjust.cuh"
#include "cuda/sample/draw.cuh"

namespace octavo::cuda {
namespace {

struct Leaders {
  Candidate given, adjusted;

  __device__ Leaders ofWarp() const { return {given.ofWarp(), adjusted.ofWarp()}; }
};

// This thread's, in one pass. NaN counts as +Infinity, so that a broken row always shows.
__device__ Leaders leadersOf(const Team& team, Logits logits) {
  Leaders leaders;
  if (!logits.mask && !logits.changed) {
    team.forEach({logits.values},
                 [&](int token, float, float given) { leaders.given.consider({fminf(given, INFINITY), token}); });
    return {leaders.given, leaders.given};
  }
  team.forEach(logits, [&](int token, float adjusted, float given) {
    leaders.given.consider({fminf(given, INFINITY), token});
    leaders.adjusted.consider({fminf(adjusted, INFINITY), token});
  });
  return leaders;
}

__device__ void reportLogprobs(Team& team, const float* logits, int token, Candidate mine, Candidate best, int topCount,
                               Result& result) {
  const float chosen = logits[token];
  Sums sums;       // mass, and tokens likelier than the chosen one
  Candidate next;  // the thread's best after `mine`
  team.forEach({logits}, [&](int other, float logit, float) {
    sums.add(fastExp2(kLog2E * (logit - best.value)), logit > chosen);
    if (other != mine.token) next.consider({logit, other});
  });
  sums = team.reduce(sums);
  const float largest = best.value, logMass = logf(sums.first);
  if (team.leads()) result.logprob = chosen - largest - logMass, result.rank = 1 + static_cast<int>(sums.second);

  for (int place = 0; place < topCount; place++) {
    if (place > 0) {
      // A thread has to look again only when it has had two places.
      if (mine.token == best.token) {
        if (next.token == mine.token) {
          next = {};
          team.forEach({logits}, [&](int other, float logit, float) {
            if (mine.beats({logit, other})) next.consider({logit, other});
          });
        }
        mine = next;
      }
      best = team.reduce(mine);
    }
    if (team.leads()) result.top[place] = {best.token, best.value - largest - logMass};
  }
}

__global__ void __launch_bounds__(kTeamThreads)
    sample(SampleOp op, const Step* step, const StepPlan* plan, float* changedRows, int teamSize) {
  extern __shared__ uint32_t bits[];  // the block's part of the mask, then as many for adjustLogits
  const int index = blockIdx.x / teamSize;
  if (index >= step->outputs) return awaitEarlierKernels();
  const Output output = step->output(index);
  const Sequence& sequence = step->sequenceOfRow(output.row);
  const int position = sequence.positionOf(output.row);
  int32_t* history = op.history.row<int32_t>(sequence.slot);
  Result& result = plan->results[index];
  Logits logits{op.logits.row<float>(index)};
  Team team(teamSize, op.vocabulary);
  if (sequence.mask != 0) {
    const uint32_t* words = plan->lateWords + (sequence.mask - step->words) + team.firstToken / 32;
    for (int i = threadIdx.x; i < team.bitWords(); i += kTeamThreads) bits[i] = words[i];
    logits.mask = bits;
    __syncthreads();
  }
  awaitEarlierKernels();
  letNextKernelStart();

  if (output.draws && sequence.adjustsValues()) {
    float* changes = changedRows + static_cast<size_t>(index) * op.logits.stride;
    logits = adjustLogits(team, *step, sequence, history, position + 1, logits, changes, bits, bits + team.bitWords());
  }
  const Leaders mine = leadersOf(team, logits), leaders = team.reduce(mine);
  const int token = !isfinite(leaders.given.value) ? kFailedToken
                    : output.draws ? draw(team, sequence, position, logits, mine.adjusted, leaders.adjusted)
                                   : history[position + 1];
  if (team.leads()) {
    result.token = token;
    result.accepted = output.draws && judgeDraft(sequence, output.row, token, history, plan->verdicts);
    result.match = 0;
    if (output.draws && position + 1 < op.history.columns) history[position + 1] = max(token, 0);
  }
  if (token != kFailedToken && output.topCount >= 0)
    reportLogprobs(team, logits.values, token, mine.given, leaders.given, output.topCount, result);
}

// Even with many outputs a row has two blocks, so that the rows in progress fit in L2 for every pass.
constexpr int kSmallestTeam = 2;

size_t bitBytes(const SampleOp& op, int teamSize) { return 2 * (op.vocabulary / teamSize / 32 + 2) * sizeof(uint32_t); }

}  // namespace

Launch compile(Context& context, const SampleOp& op) {
  constexpr int kStaticBytes = 18 * 1024;
  require(bitBytes(op, context.hopper ? kSmallestTeam : 1) + kStaticBytes <= context.sharedBytesPerBlock,
          "this card has too little shared memory for the vocabulary");
  const Allocation adjusted =
      context.scratch(Scratch::adjustedLogits, size_t(op.logits.rows) * op.logits.stride * sizeof(float));
  context.load(sample);
  return [&context, op, adjusted](const StepShape& shape) {
    if (shape.outputs == 0) return;
    const int fittedSize = shape.outputs <= 12 ? kLargestTeam : shape.outputs <= 32 ? 4 : kSmallestTeam;
    // The size of a team sets the order of its sums.
    const int teamSize = !context.hopper ? 1 : context.deterministic ? 4 : fittedSize;
    context.launch(sample, {dim3(shape.outputs * teamSize), kTeamThreads, bitBytes(op, teamSize), teamSize}, op,
                   context.step, context.plan, static_cast<float*>(adjusted.get()), teamSize);
  };
}

}  // namespace octavo::cuda
