// For every op that multiplies by a matrix.
#pragma once

#include "addon/views.h"
#include "core/ops/linear.h"

namespace octavo {

// The parent's `scales`, if it has any.
WeightScales readScales(const Fields& parent, Views& views);
void checkScales(const WeightScales& scales, const Matrix& weight);

}  // namespace octavo
