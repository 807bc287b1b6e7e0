// The meeting place of CPU ranks. They exchange copies, never addresses, so a rank that dies and frees its memory
// cannot take the others with it.
#pragma once

#include "core/device.h"

namespace octavo {

class SharedGroup {
 public:
  static constexpr size_t kStateBytes = 2 << 20;

  // Returns once every rank has joined.
  explicit SharedGroup(const DeviceOptions& options);

  int size() const { return options_.group.size; }
  // The most that a rank can offer in one exchange: a whole number of cache lines.
  size_t capacity() const { return capacity_; }
  // Offers bytes, and returns once every rank has.
  void exchange(const void* data, size_t bytes);
  // What a rank offered in the last exchange. The offers lie capacity() apart.
  const void* offer(int rank) const { return slot(rank); }

 private:
  char* slot(int rank) const;
  void meet();

  const DeviceOptions& options_;
  size_t capacity_;
  uint64_t round_ = 0;
};

}  // namespace octavo
