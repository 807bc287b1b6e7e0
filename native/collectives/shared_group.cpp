#include "collectives/shared_group.h"

#include <cstring>
#include <stdexcept>

#include "cpu/spin.h"

namespace octavo {

// The state is a count of arrivals, then two sets of slots. Rounds alternate between the sets, so a rank can fill
// one while a slower rank still reads the other.
constexpr size_t kCounterBytes = 2 * kCacheLine;
constexpr std::chrono::microseconds kNap{50};

SharedGroup::SharedGroup(const DeviceOptions& options, const Group& group)
    : CpuGroup(options, group), capacity_((kStateBytes - kCounterBytes) / 2 / size() / kCacheLine * kCacheLine) {
  if (capacity_ == 0) throw std::invalid_argument("the group has too many ranks");
  meet();
}

char* SharedGroup::slot(int rank) const {
  return static_cast<char*>(group_.state) + kCounterBytes + (round_ % 2 * size() + rank) * capacity_;
}

const void* SharedGroup::exchange(const void* data, size_t bytes) {
  ++round_;
  std::memcpy(slot(group_.rank), data, bytes);
  meet();
  return slot(0);
}

void SharedGroup::meet() {
  auto& arrivals = *static_cast<std::atomic<uint64_t>*>(group_.state);
  const uint64_t everyone = (round_ + 1) * size();
  arrivals.fetch_add(1, std::memory_order_release);
  const auto met = [&] { return arrivals.load(std::memory_order_acquire) >= everyone; };
  if (spinUntil(met)) return;
  while (!met()) {
    giveUpIfAborted();
    std::this_thread::sleep_for(kNap);
  }
}

}  // namespace octavo
