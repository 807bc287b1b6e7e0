// What every kernel needs.
#pragma once

#include "cpu/workspace.h"

namespace octavo::cpu::OCTAVO_ISA {

// Calls body(row, thread) for every row. A few light rows take less time than handing them to another thread.
template <typename Body>
void forEachRow(Workspace& workspace, int rows, const Body& body) {
  constexpr int kRowsPerTask = 4;
  workspace.pool.forEach(ceilDivide(rows, kRowsPerTask), [&](int task, int thread) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) body(row, thread);
  });
}

}  // namespace octavo::cpu::OCTAVO_ISA
