// Mirrors src/program/ops/draft.ts.
#pragma once

#include "core/tensor.h"

namespace octavo {

constexpr int kLongestMatch = 32;

struct LookUpDraftsOp {
  static constexpr const char* kName = "lookUpDrafts";
  Tensor history;
  int count;

  // Of the runs that end at `end` and at `last`.
  OCTAVO_SHARED static int matchLength(const int32_t* tokens, int end, int last) {
    int length = 0;
    while (length < kLongestMatch && length <= end && tokens[end - length] == tokens[last - length]) length++;
    return length;
  }
  OCTAVO_SHARED void writeDraft(int32_t* tokens, int end, int last, int draft) const {
    if (last + 1 + draft < history.columns) tokens[last + 1 + draft] = tokens[end + 1 + draft % (last - end)];
  }
};

struct CopyRowsOp {
  static constexpr const char* kName = "copyRows";
  enum Route { across, keep, recall } route;
  Tensor input;
  Norm norm;
  Tensor output;

  OCTAVO_SHARED Extent extent() const { return route == keep ? Extent::outputs : Extent::tokens; }
};

struct SpreadLogitsOp {
  static constexpr const char* kName = "spreadLogits";
  Tensor input;
  Tensor sources;
  Tensor output;

  OCTAVO_SHARED bool isColumn(int source) const { return source >= 0 && source < input.columns; }
};

}  // namespace octavo
