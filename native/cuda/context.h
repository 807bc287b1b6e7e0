// One rank's card: its stream, its scratch memory, and how kernels are loaded and launched on it.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "core/device.h"
#include "cuda/check.h"
#include "cuda/step_plan.h"

namespace octavo {
class NcclGroup;
}

namespace octavo::cuda {

struct Grid {
  dim3 blocks;
  int threads;
  size_t sharedBytes = 0;
  int cluster = 1;  // blocks a cluster, along x
};

// Shared memory for each of two blocks on a Hopper multiprocessor, so that consecutive kernels overlap. It leaves
// a few kilobytes for the small kernels between them.
constexpr int kHalfSharedBytes = 110 * 1024;

// A compiled op. Ops run one after another, so all ops of a kind can share their scratch memory.
using Launch = std::function<void(const StepShape&)>;

enum class Scratch {
  linearInput,
  linearInputScales,
  attentionParts,
  attentionCounters,
  attentionRotations,
  latentAttention,
  latentCounter,
  adjustedLogits,
  deltaChunks,
  experts,
  gathered
};

class Context {
 public:
  explicit Context(const DeviceOptions& options);
  ~Context();
  Context(const Context&) = delete;

  Allocation allocate(size_t bytes);
  // Zero when first handed out.
  Allocation scratch(Scratch purpose, size_t bytes);
  void synchronize(const char* doing) { check(cudaStreamSynchronize(stream), doing); }

  // Call while compiling: CUDA loads a kernel at its first use, which would stall or deadlock a step.
  template <typename... Parameters>
  auto load(void (*kernel)(Parameters...)) {
    loadKernel(reinterpret_cast<const void*>(kernel));
    return kernel;
  }

  // On Hopper a kernel may start while earlier ones still run. Until it calls awaitEarlierKernels() it must
  // write nothing, and read only weights, the step and what earlier steps cached.
  template <typename... Parameters>
  void launch(void (*kernel)(Parameters...), const Grid& grid, std::type_identity_t<Parameters>... arguments) {
    void* pointers[] = {&arguments...};
    launchKernel(reinterpret_cast<const void*>(kernel), grid, pointers);
  }

  // The next kernel starts only when all earlier work is complete.
  void fence() { overlapNext_ = false; }

  // For the kernels of a small step. If each takes half of every multiprocessor, and no block leaves before its
  // wait, a kernel's blocks take exactly the places that the last but one leaves. Two blocks of one kernel on a
  // multiprocessor would share its port to memory, and end microseconds after the rest.
  Grid oneBlockEach(int threads) const {
    return {dim3(multiprocessors), threads, size_t(std::min(kHalfSharedBytes, sharedBytesPerBlock))};
  }

  std::string name;
  bool hopper;  // false when the generic kernels are forced
  bool deterministic;
  int multiprocessors;
  int sharedBytesPerBlock;
  StepLimits limits;
  cudaStream_t stream = nullptr;
  PerGroup<NcclGroup*> groups{};  // null where the rank is alone
  // Device copies of the running step.
  const Step* step = nullptr;
  const StepPlan* plan = nullptr;

 private:
  void loadKernel(const void* kernel);
  void launchKernel(const void* kernel, const Grid& grid, void** arguments);

  std::set<const void*> loaded_;
  std::map<Scratch, std::pair<Allocation, size_t>> scratch_;
  bool overlapNext_ = false;
};

}  // namespace octavo::cuda
