#pragma once

#include "core/backend.h"

namespace octavo {

// Throws unless the op's shapes, types and alignment are as src/program/ops.ts describes them.
void checkOp(const Op& op, const DeviceTraits& traits, int ranks);

}  // namespace octavo
