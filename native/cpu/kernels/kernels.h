// Each of these reserves the scratch memory that its op needs, and returns the code that runs it.
#pragma once

#include "cpu/kernel_set.h"

namespace octavo::cpu::OCTAVO_ISA {

Kernel compile(const PackOp& op, Workspace& workspace);
Kernel compile(const EmbedOp& op, Workspace& workspace);
Kernel compile(const LinearOp& op, Workspace& workspace);
Kernel compile(const AttentionOp& op, Workspace& workspace);
Kernel compile(const AddBiasOp& op, Workspace& workspace);
Kernel compile(const SelectOutputsOp& op, Workspace& workspace);
Kernel compile(const AllReduceOp& op, Workspace& workspace);
Kernel compile(const AllGatherOp& op, Workspace& workspace);
Kernel compile(const SampleOp& op, Workspace& workspace);

// Calls body(row, thread) for every row. A few light rows take less time than handing them to another thread.
template <typename Body>
void forEachRow(Workspace& workspace, int rows, const Body& body) {
  constexpr int kRowsPerTask = 4;
  workspace.pool.forEach(ceilDivide(rows, kRowsPerTask), [&](int task, int thread) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) body(row, thread);
  });
}

}  // namespace octavo::cpu::OCTAVO_ISA
