#include "cuda/linear/warpgroup/kernel.cuh"

namespace octavo::cuda {

template std::vector<WarpgroupVariant> warpgroupVariants<f8, false>();

}  // namespace octavo::cuda
