// The tile shapes that the wgmma kernel is compiled for.
#pragma once

#include <vector>

#include "cuda/linear/warpgroup/shape.cuh"

namespace octavo::cuda {

struct WarpgroupVariant {
  TileShape shape;
  void (*kernel)(WarpgroupParameters);
};

// Each kind of weights is compiled in a file of its own, so that they build side by side.
template <typename Weight, bool kScaledByDepth>
std::vector<WarpgroupVariant> warpgroupVariants();

}  // namespace octavo::cuda
