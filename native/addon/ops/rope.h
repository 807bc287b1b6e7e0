// What both kinds of attention read.
#pragma once

#include "addon/views.h"
#include "core/ops/attention.h"

namespace octavo {

inline Rope optionalRope(const Fields& op, Views& views) {
  if (!op.has("rope")) return {};
  const Fields rope = op.object("rope");
  return {views.tensor(rope, "frequencies"), rope.real("gain")};
}

}  // namespace octavo
