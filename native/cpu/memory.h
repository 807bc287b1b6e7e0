#pragma once

#include "core/device.h"

namespace octavo {

// Cuts buffers from large mappings, so that small matrices also lie on huge pages and streaming them misses no TLB.
class PageAllocator {
 public:
  // Zeroed, and aligned to 256 bytes.
  Allocation allocate(size_t bytes);

 private:
  Allocation region_;
  size_t used_ = 0;
};

MemoryInfo machineMemory();

}  // namespace octavo
