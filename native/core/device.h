// How a device is opened, and what it says of itself. src/program/addon.ts documents the fields.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "core/step.h"

namespace octavo {

struct Group {
  int rank = 0;
  int size = 1;
  void* state = nullptr;
  std::vector<int> sockets;
  std::vector<uint8_t> ncclId;
};

// One for each GroupName of core/ops/collectives.h, which indexes it.
template <typename T>
using PerGroup = std::array<T, 2>;

struct DeviceOptions {
  StepLimits limits;
  int index = 0;
  int threads = 1;
  std::string kernels;
  bool deterministic = false;
  PerGroup<Group> groups;
  std::string ncclLibrary;
  std::string ncclHostId;
  const std::atomic<int32_t>* abort = nullptr;

  bool aborted() const { return abort && abort->load(std::memory_order_relaxed) != 0; }
};

struct DeviceTraits {
  std::string name;
  std::string kernels;
  bool fp8Activations = false;
  int wideActivationRows = 0;
  bool graphs = false;
};

struct MemoryInfo {
  size_t freeBytes, totalBytes;
};

// Frees itself. Allocations and programs are destroyed before their back end.
using Allocation = std::shared_ptr<void>;

}  // namespace octavo
