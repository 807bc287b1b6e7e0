#include "cuda/linear/warpgroup/kernel.cuh"

namespace octavo::cuda {

template std::vector<WarpgroupVariant> warpgroupVariants<Fp4, false>();

}  // namespace octavo::cuda
