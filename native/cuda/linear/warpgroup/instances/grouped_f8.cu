#include "cuda/linear/warpgroup/kernel.cuh"

namespace octavo::cuda {

template std::vector<WarpgroupVariant> warpgroupVariants<GroupedF8, false>();

}  // namespace octavo::cuda
