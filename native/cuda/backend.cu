#include <thread>

#include "collectives/nccl_group.h"
#include "core/ops/collectives.h"
#include "cuda/linear/kernels.h"
#include "cuda/matrix_layout.cuh"
#include "cuda/program.h"

namespace octavo {
namespace cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const DeviceOptions& options) : context_(options), queue_(context_), groups_(joinNccl(options)) {
    for (const GroupName name : {kTensorGroup, kPipelineGroup}) {
      context_.groups[name] = groups_[name].get();
      if (groups_[name]) warmUp(name, options.groups[name]);
    }
  }

  DeviceTraits traits() const override {
    const int wideActivationRows = context_.deterministic ? 0 : kStreamedRows;
    return {context_.name, context_.hopper ? "hopper" : "generic", context_.hopper, wideActivationRows, true};
  }

  MemoryInfo memory() const override {
    MemoryInfo info;
    check(cudaMemGetInfo(&info.freeBytes, &info.totalBytes), "measuring memory");
    return info;
  }

  Allocation allocate(size_t bytes) override { return context_.allocate(bytes); }

  size_t matrixBytes(DType dtype, int rows, int columns) const override {
    require(dtype != DType::f32 && dtype != DType::f16, "unquantised weights must be bf16");
    return static_cast<size_t>(rows / kTileRows) * tilesAlongK(dtype, columns) * tileBytesOf(dtype);
  }

  // From pageable memory the driver first copies to a buffer of its own, on one core.
  Allocation pin(void* memory, size_t bytes) override {
    check(cudaHostRegister(memory, bytes, cudaHostRegisterDefault), "pinning memory");
    return {memory, cudaHostUnregister};
  }

  void upload(void* target, const void* source, size_t bytes) override {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, context_.stream), "uploading");
    context_.synchronize("uploading");
  }

  void download(void* target, const void* source, size_t bytes) override {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, context_.stream), "downloading");
    context_.synchronize("downloading");
  }

  std::unique_ptr<Program> compile(std::vector<Op> ops, const StepLimits& capacity, bool capture) override {
    return compileProgram(context_, queue_, ops, capacity, capture);
  }

  double wait(Result* results, int count) override {
    pollUntil([&] { return queue_.oldestIsDone(); });
    return queue_.take(results, count);
  }

 private:
  // Sleeping would wake later than the shortest steps take.
  void pollUntil(auto done) {
    while (!done()) {
      for (const auto& group : groups_) {
        if (group) group->checkHealth();
      }
      std::this_thread::yield();
    }
  }

  // NCCL loads kernels and connects ranks at a collective's first use, and picks them by size.
  void warmUp(GroupName name, const Group& members) {
    constexpr size_t kLargestCount = 4 << 20;
    NcclGroup& group = *groups_[name];
    warmUpMemory_.push_back(context_.allocate((members.size + 1) * kLargestCount * sizeof(float)));
    auto* values = static_cast<float*>(warmUpMemory_.back().get());
    for (size_t count = 1024; count <= kLargestCount; count *= 64) {
      if (name == kTensorGroup) {
        group.allReduce(values, count, DType::bf16, context_.stream);
        group.allGather(values, values + kLargestCount, count, context_.stream);
        continue;
      }
      if (members.rank > 0) group.receive(values, count, members.rank - 1, context_.stream);
      if (members.rank + 1 < members.size) group.send(values, count, members.rank + 1, context_.stream);
    }
    pollUntil([&] { return cudaStreamQuery(context_.stream) != cudaErrorNotReady; });
    context_.synchronize("warming up NCCL");
  }

  Context context_;
  StepQueue queue_;
  std::vector<Allocation> warmUpMemory_;
  // Last, so that their kernels are aborted before anything that waits for them is freed.
  PerGroup<std::unique_ptr<NcclGroup>> groups_;
};

}  // namespace
}  // namespace cuda

std::vector<CudaCard> listCudaCards() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    throw std::runtime_error("no NVIDIA driver for CUDA " + std::to_string(CUDART_VERSION / 1000) + " is installed");
  }
  cuda::check(status, "looking for cards");
  std::vector<CudaCard> cards;
  for (int index = 0; index < count; index++) {
    cudaDeviceProp card;
    cuda::check(cudaGetDeviceProperties(&card, index), "describing a card");
    cards.push_back({card.name, card.major * 10 + card.minor, card.totalGlobalMem});
  }
  return cards;
}

std::unique_ptr<Backend> openCuda(const DeviceOptions& options) { return std::make_unique<cuda::CudaBackend>(options); }

}  // namespace octavo
