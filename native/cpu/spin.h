#pragma once

#include <chrono>
#include <thread>

namespace octavo {

constexpr size_t kCacheLine = 64;

// Polls for about as long as the gap between two steps, and says whether the wait is over. It keeps offering its
// core, because with more threads than cores the thread that it waits for may need it.
template <typename Condition>
bool spinUntil(Condition done) {
  constexpr std::chrono::microseconds kPatience{300};
  constexpr int kPollsBetweenYields = 128;
  if (done()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  do {
    for (int poll = 0; poll < kPollsBetweenYields; ++poll) {
      if (done()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return done();
}

}  // namespace octavo
