#include "cuda/linear/warpgroup/kernel.cuh"

namespace octavo::cuda {

template std::vector<WarpgroupVariant> warpgroupVariants<bf16, false>();

}  // namespace octavo::cuda
