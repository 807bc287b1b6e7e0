// Which experts a token goes to.
#pragma once

#include "core/ops/experts.h"

namespace octavo::cpu::OCTAVO_ISA {

struct Pick {
  int member;  // -1 if the op does not hold the expert
  int row;
  float weight;  // with the op's gain
};

// Writes the row's op.picks() picks.
void route(const ExpertsOp& op, int row, Pick* picks);

}  // namespace octavo::cpu::OCTAVO_ISA
