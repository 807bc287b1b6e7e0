#include "cuda/context.h"

namespace octavo::cuda {
namespace {

// What a block may have on the smallest cards that the generic kernels serve, the A10 and Ada's.
constexpr int kLeastSharedBytes = 99 * 1024;

__global__ void probe() {}

// The card alone does not say: a build without 90a gives Hopper Ampere's code, in which Hopper's kernels are empty.
bool runsHopperCode(const std::string& card) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  require(status != cudaErrorNoKernelImageForDevice,
          "this build has no kernels for " + card + ". Add it to OCTAVO_CUDA_ARCHITECTURES in CMake");
  check(status, "loading a kernel");
  return attributes.ptxVersion == 90;
}

}  // namespace

Context::Context(const DeviceOptions& options) : deterministic(options.deterministic), limits(options.limits) {
  require(options.kernels.empty() || options.kernels == "generic", "the only other kernels are \"generic\"");
  check(cudaSetDevice(options.index), "opening the card");
  cudaDeviceProp card;
  check(cudaGetDeviceProperties(&card, options.index), "describing the card");
  name = card.name;
  require(card.major >= 8, "Ampere or a later card is needed, and " + name + " is older");
  const bool forced = !options.kernels.empty();
  hopper = runsHopperCode(name) && !forced;
  multiprocessors = card.multiProcessorCount;
  sharedBytesPerBlock = forced ? kLeastSharedBytes : static_cast<int>(card.sharedMemPerBlockOptin);
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
}

Context::~Context() { cudaStreamDestroy(stream); }

Allocation Context::allocate(size_t bytes) {
  void* address = nullptr;
  bytes = roundUp<size_t>(std::max<size_t>(bytes, 1), 256);
  check(cudaMalloc(&address, bytes), ("allocating " + std::to_string(bytes >> 20) + " MiB").c_str());
  Allocation allocation(address, cudaFree);
  check(cudaMemsetAsync(address, 0, bytes, stream), "clearing memory");
  return allocation;
}

Allocation Context::scratch(Scratch purpose, size_t bytes) {
  auto& [allocation, size] = scratch_[purpose];
  if (!allocation || size < bytes) {
    allocation = allocate(bytes);
    size = bytes;
  }
  return allocation;
}

void Context::loadKernel(const void* kernel) {
  if (!loaded_.insert(kernel).second) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  // The limit holds for the whole process, so it is the card's even where generic kernels are held to less.
  int card, mostBytes;
  check(cudaGetDevice(&card), "loading a kernel");
  check(cudaDeviceGetAttribute(&mostBytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, card), "loading a kernel");
  const int dynamicBytes = mostBytes - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamicBytes), "loading a kernel");
  // Kernels can share a multiprocessor only if they divide its L1 the same way.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        "loading a kernel");
}

void Context::launchKernel(const void* kernel, const Grid& grid, void** arguments) {
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{grid.blocks, dim3(grid.threads), grid.sharedBytes, stream, attributes, 0};
  if (hopper && overlapNext_) {
    auto& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    auto& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
  overlapNext_ = true;
}

}  // namespace octavo::cuda
