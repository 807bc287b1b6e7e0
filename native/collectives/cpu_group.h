// How CPU ranks reach each other. They exchange copies, never addresses, so a rank that dies and frees its memory
// cannot take the others with it.
#pragma once

#include "core/device.h"

namespace octavo {

class CpuGroup {
 public:
  CpuGroup(const DeviceOptions& options, const Group& group) : options_(options), group_(group) {}
  virtual ~CpuGroup() = default;

  int size() const { return group_.size; }
  // The most that a rank can offer in one exchange: a whole number of cache lines.
  virtual size_t capacity() const = 0;
  // Offers bytes, and returns once every rank has. Their offers lie capacity() apart, in rank order.
  virtual const void* exchange(const void* data, size_t bytes) = 0;

 protected:
  void giveUpIfAborted() const;

  const DeviceOptions& options_;
  const Group& group_;
};

// `options` must outlive them.
PerGroup<std::unique_ptr<CpuGroup>> joinCpuGroups(const DeviceOptions& options);

}  // namespace octavo
