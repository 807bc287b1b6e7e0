// A list of ops as launches, or as graphs cut at each collective.
#pragma once

#include "core/backend.h"
#include "cuda/step_queue.h"

namespace octavo::cuda {

std::unique_ptr<Program> compileProgram(Context& context, StepQueue& queue, const std::vector<Op>& ops,
                                        const StepLimits& capacity, bool capture);

}  // namespace octavo::cuda
