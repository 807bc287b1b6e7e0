#pragma once

#include <climits>
#include <map>

#include "core/ops.h"
#include "core/step.h"

namespace octavo {

constexpr int kHeaderWords = sizeof(Step) / sizeof(int32_t);

// What a step must keep within for one program to stay inside its buffers.
class StepBounds {
 public:
  StepBounds(const StepLimits& limits, bool captured);

  // Tightens the bounds to suit one more op.
  void cover(const Op& op);
  // All the words that the header counts must be readable.
  void check(const Step& step) const;

  const StepLimits& capacity() const { return limits_; }
  bool needsStep() const { return needsStep_; }
  bool samples() const { return vocabulary_ != INT_MAX; }

 private:
  void coverRows(Extent extent, const Tensor& tensor);
  void coverHistory(const Tensor& history);
  void coverStates(const Tensor& states);
  void checkDrafts(const Sequence& sequence) const;
  void checkStates(const Step& step, const Sequence& sequence) const;
  void checkSequence(const Step& step, int index) const;
  void checkOutput(const Step& step, const Output& output) const;

  StepLimits limits_;
  bool captured_;
  bool needsStep_ = false;
  int slots_;
  int historyLength_ = INT_MAX / 2;
  int positions_ = INT_MAX / 2;
  int vocabulary_ = INT_MAX;
  int stateSlots_ = INT_MAX;
  std::map<int, int> blocksByBlockSize_;
};

}  // namespace octavo
