#include "core/ops/experts.h"
#include "cuda/context.h"

namespace octavo::cuda {

Launch compile(Context&, const ExpertsOp&) { throw std::invalid_argument("CUDA has no kernel for experts yet"); }

}  // namespace octavo::cuda
