// A list of ops as launches, or as graphs cut at each collective.
#pragma once

#include "collectives/nccl_group.h"
#include "core/backend.h"
#include "cuda/step_queue.h"

namespace octavo::cuda {

// `group` is null for a single rank.
std::unique_ptr<Program> compileProgram(Context& context, StepQueue& queue, NcclGroup* group, int ranks,
                                        const std::vector<Op>& ops, bool capture);

}  // namespace octavo::cuda
