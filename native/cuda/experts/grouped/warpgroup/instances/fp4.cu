#include "cuda/experts/grouped/warpgroup/kernel.cuh"

namespace octavo::cuda::experts {

template WarpgroupKernel warpgroupKernel<Fp4>(bool, bool);

}  // namespace octavo::cuda::experts
