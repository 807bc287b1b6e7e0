#include "cuda/experts/grouped/warpgroup/kernel.cuh"

namespace octavo::cuda::experts {

template WarpgroupKernel warpgroupKernel<GroupedF8>(bool, bool);

}  // namespace octavo::cuda::experts
