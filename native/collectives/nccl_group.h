// One rank's NCCL communicator. Only the thread that made it may use it.
#pragma once

#include <cuda_runtime.h>

#include "core/device.h"

namespace octavo {

class NcclGroup {
 public:
  virtual ~NcclGroup() = default;
  virtual int size() const = 0;
  virtual void allReduce(void* values, size_t count, DType dtype, cudaStream_t stream) = 0;
  // `output` gets each rank's `count` floats in rank order.
  virtual void allGather(const void* input, void* output, size_t count, cudaStream_t stream) = 0;
  virtual void send(const void* data, size_t bytes, int peer, cudaStream_t stream) = 0;
  virtual void receive(void* data, size_t bytes, int peer, cudaStream_t stream) = 0;
  // Throws if the communicator has failed or the group was told to abort. Call while waiting for the stream.
  virtual void checkHealth() = 0;
};

// Returns once every rank has joined. A group of one is null, and needs no NCCL.
PerGroup<std::unique_ptr<NcclGroup>> joinNccl(const DeviceOptions& options);

}  // namespace octavo
