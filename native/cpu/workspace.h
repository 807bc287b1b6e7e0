// What a kernel runs with.
#pragma once

#include <functional>

#include "collectives/cpu_group.h"
#include "core/verdicts.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"

namespace octavo::cpu {

// Memory that one op at a time works in. It grows, and so moves, only while programs compile.
class Scratch {
 public:
  explicit Scratch(int parts) : parts_(parts) {}

  void reserve(size_t partBytes) {
    if (partBytes <= partBytes_) return;
    const size_t rounded = roundUp(partBytes, kCacheLine);
    memory_ = PageAllocator().allocate(rounded * parts_);
    partBytes_ = rounded;
  }

  template <typename T>
  T* as(int part = 0) const {
    return reinterpret_cast<T*>(static_cast<char*>(memory_.get()) + part * partBytes_);
  }

 private:
  int parts_;
  size_t partBytes_ = 0;
  Allocation memory_;
};

struct Workspace {
  explicit Workspace(const DeviceOptions& options)
      : pool(options.threads), local(options.threads), groups(joinCpuGroups(options)) {}

  ThreadPool pool;
  Scratch shared{1};
  Scratch outer{1};  // For code that calls other code, which uses the other two.
  Scratch local;     // A part for each thread.
  PerGroup<std::unique_ptr<CpuGroup>> groups;
  std::vector<Verdicts> verdicts;  // For each slot.
  bool amx = false;                // Linears then use it. Its processors' vectors multiply FP32 faster than bf16.
  Result* results = nullptr;       // Of the step that is running.
};

using Kernel = std::function<void(const Step&)>;

}  // namespace octavo::cpu
