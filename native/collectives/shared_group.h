// CPU ranks of one process that meet in shared memory, which is the quickest way.
#pragma once

#include "collectives/cpu_group.h"

namespace octavo {

class SharedGroup final : public CpuGroup {
 public:
  static constexpr size_t kStateBytes = 2 << 20;

  // Returns once every rank has joined.
  SharedGroup(const DeviceOptions& options, const Group& group);

  size_t capacity() const override { return capacity_; }
  const void* exchange(const void* data, size_t bytes) override;

 private:
  char* slot(int rank) const;
  void meet();

  size_t capacity_;
  uint64_t round_ = 0;
};

}  // namespace octavo
