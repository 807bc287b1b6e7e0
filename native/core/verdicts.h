// Which drafts were accepted. A device keeps this for each slot: the sample op writes it, and later ops and steps read
// it.
#pragma once

#include "core/step.h"

namespace octavo {

struct Verdicts {
  bool accepted[kMaxDrafts + 1];

  // How many of the first `drafts` were accepted before any was not.
  OCTAVO_SHARED int leading(int drafts) const {
    int count = 0;
    while (count < drafts && accepted[count]) count++;
    return count;
  }
};

// How many of the sequence's drafts lie at or before the row. Negative before the row that the first draft follows.
OCTAVO_SHARED inline int draftsThrough(const Sequence& sequence, int row) {
  return row - (sequence.firstRow + sequence.rowCount - 1 - sequence.draftCount);
}

// Whether a draft follows the row, and `token` is that draft. Call before the token replaces it in the history.
OCTAVO_SHARED inline bool judgeDraft(const Sequence& sequence, int row, int token, const int32_t* history,
                                     Verdicts* slots) {
  const int draft = draftsThrough(sequence, row);
  if (draft < 0 || draft == sequence.draftCount) return false;
  return slots[sequence.slot].accepted[draft] = token == history[sequence.positionOf(row) + 1];
}

OCTAVO_SHARED inline bool isLastDraw(const Sequence& sequence, const Output& output, const Verdicts* slots) {
  return output.draws && draftsThrough(sequence, output.row) == slots[sequence.slot].leading(sequence.draftCount);
}

inline bool awaitsVerdicts(const Step& step) {
  for (int index = 0; index < step.sequences; index++) {
    if (step.sequence(index).pendingDrafts > 0) return true;
  }
  return false;
}

// Takes back the pending drafts that were rejected, in the device's own copy of the step.
OCTAVO_SHARED inline void rewindSequence(Step& step, int index, const Verdicts* slots) {
  Sequence& sequence = reinterpret_cast<Sequence*>(&step + 1)[index];
  const int accepted = slots[sequence.slot].leading(sequence.pendingDrafts);
  if (accepted == sequence.pendingDrafts) return;
  sequence.position -= sequence.pendingDrafts - accepted;
  if (sequence.earlierStates != 0) sequence.state = step.at(sequence.earlierStates)[accepted];
}

}  // namespace octavo
