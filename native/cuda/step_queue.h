// Carries steps to the card and results back, with several steps in flight.
#pragma once

#include <vector>

#include "cuda/attention/plan.h"
#include "cuda/context.h"

namespace octavo::cuda {

// Both directions go through pinned memory that kernels address directly: a copy engine in the stream would
// leave the card idle for several microseconds at each hand-over.
class StepQueue {
 public:
  explicit StepQueue(Context& context);

  // Plans the step and sends it. `end` follows its launches.
  StepShape begin(const Step& step, AttentionBudget budget);
  void addLateWords(const Step& step);
  void end();
  bool oldestIsDone() const;
  // Takes the oldest step, which is done, and returns its milliseconds.
  double take(Result* results, int count);

 private:
  using Event = std::shared_ptr<CUevent_st>;
  struct Slot {
    Allocation plan, step, results;
    Event started, ended;
    bool queued;  // behind the step before, whose end is then its start
  };

  Slot& slot(uint64_t step) { return slots_[step % slots_.size()]; }

  Context& context_;
  std::shared_ptr<CUstream_st> lateStream_;
  Event lateWordsLanded_;
  Allocation devicePlan_, deviceStep_, deviceLateWords_, verdicts_;
  // One to spare, as a queued step is timed from the event of the one before.
  std::vector<Slot> slots_;
  uint64_t begun_ = 0, taken_ = 0;
};

}  // namespace octavo::cuda
