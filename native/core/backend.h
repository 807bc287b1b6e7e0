// What a back end implements. The addon has checked every op and step before it gets here, so a back end
// refuses only what it cannot do. Errors are std::exceptions. src/program/addon.ts documents the calls.
#pragma once

#include "core/device.h"
#include "core/ops.h"

namespace octavo {

class Program {
 public:
  virtual ~Program() = default;
  // The step has no tokens when the program only packs weights.
  virtual void run(const Step& step) = 0;
  // Follows `run` of a step with late words, which are now behind it.
  virtual void resume(const Step& step) = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual DeviceTraits traits() const = 0;
  virtual MemoryInfo memory() const = 0;
  virtual Allocation allocate(size_t bytes) = 0;
  // All-zero bytes must stand for an all-zero matrix.
  virtual size_t matrixBytes(DType dtype, int rows, int columns) const = 0;
  // Readies host memory for quick uploads, for as long as the result lives.
  virtual Allocation pin(void*, size_t) { return {}; }
  virtual void upload(void* target, const void* source, size_t bytes) = 0;
  virtual void download(void* target, const void* source, size_t bytes) = 0;
  // `capacity` is the largest step that all the ops' tensors hold.
  virtual std::unique_ptr<Program> compile(std::vector<Op> ops, const StepLimits& capacity, bool capture) = 0;
  // Waits for the oldest step, copies its first `count` results, and returns its milliseconds.
  virtual double wait(Result* results, int count) = 0;
};

struct CudaCard {
  std::string name;
  int capability;
  size_t memoryBytes;
};

std::unique_ptr<Backend> openCpu(const DeviceOptions& options);

// A build without CUDA has these too. Where there is no card, each throws the reason.
std::vector<CudaCard> listCudaCards();
std::unique_ptr<Backend> openCuda(const DeviceOptions& options);
std::vector<uint8_t> createNcclId(const std::string& library);

}  // namespace octavo
