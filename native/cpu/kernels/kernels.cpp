#include "cpu/kernel_set.h"
#include "cpu/kernels/compile.h"
#include "cpu/kernels/layout.h"

namespace octavo::cpu::OCTAVO_ISA {

static Kernel compileAny(const Op& op, Workspace& workspace) {
  return std::visit([&](const auto& specific) { return compile(specific, workspace); }, op);
}

const KernelSet kKernels{matrixBytes, compileAny};

}  // namespace octavo::cpu::OCTAVO_ISA
