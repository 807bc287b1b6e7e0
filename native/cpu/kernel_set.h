// What the back end and the kernels of one instruction set know of each other.
#pragma once

#include "core/ops.h"
#include "cpu/workspace.h"

namespace octavo::cpu {

struct KernelSet {
  size_t (*matrixBytes)(DType dtype, int rows, int columns);
  Kernel (*compile)(const Op& op, Workspace& workspace);
};

namespace avx512 {
extern const KernelSet kKernels;
}
namespace avx2 {
extern const KernelSet kKernels;
}
namespace portable {
extern const KernelSet kKernels;
}

}  // namespace octavo::cpu
