#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/spin.h"

namespace octavo {

// Each thread walks a run of consecutive tasks, which keeps its reads sequential, then steals from the ends of the
// other runs. A job waits for its tasks and not for the threads, so one that has lost its core holds nobody up.
class ThreadPool {
 public:
  // The caller is thread 0.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(runs_.size()); }

  // Calls body(task, thread), which must not throw, for every task below `count`.
  template <typename Body>
  void forEach(int count, const Body& body) {
    run(count, &body, [](const void* data, int task, int thread) { (*static_cast<const Body*>(data))(task, thread); });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(kCacheLine) Run {
    struct alignas(8) Span {
      int begin, end;
    };
    std::atomic<Span> tasks{Span{0, 0}};

    // Returns -1 when none is left.
    int take(bool fromFront);
  };

  void run(int count, const void* body, Call call);
  void work(int thread);
  void drain(int thread);
  void stop();
  template <typename Condition>
  void waitUntil(Condition done);
  void wakeSleepers();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  // A job's body and call are only read by a thread that holds one of its tasks.
  alignas(kCacheLine) const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> job_{0};
  std::atomic<bool> stopping_{false};
  alignas(kCacheLine) std::atomic<int> unfinished_{0};
  alignas(kCacheLine) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace octavo
