#include "cpu/thread_pool.h"

namespace octavo {

int ThreadPool::Run::take(bool fromFront) {
  Span span = tasks.load(std::memory_order_relaxed);
  while (span.begin < span.end) {
    const Span rest = fromFront ? Span{span.begin + 1, span.end} : Span{span.begin, span.end - 1};
    if (tasks.compare_exchange_weak(span, rest, std::memory_order_acquire)) return fromFront ? span.begin : rest.end;
  }
  return -1;
}

ThreadPool::ThreadPool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  wakeSleepers();
  for (std::thread& worker : workers_) worker.join();
}

// A sleeper counts itself and then tests its condition; a waker changes the condition and then reads the count.
// All four accesses are sequentially consistent, so one of the two sees the other.
template <typename Condition>
void ThreadPool::waitUntil(Condition done) {
  if (spinUntil(done)) return;
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, done);
  --sleepers_;
}

void ThreadPool::wakeSleepers() {
  if (sleepers_ == 0) return;
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

void ThreadPool::run(int count, const void* body, Call call) {
  if (count <= 1 || size() == 1) {
    for (int task = 0; task < count; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto boundary = [&](int64_t thread) { return static_cast<int>((thread * count + size() - 1) / size()); };
  for (int thread = 0; thread < size(); ++thread) {
    runs_[thread].tasks.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  ++job_;
  wakeSleepers();
  drain(0);
  waitUntil([&] { return unfinished_ == 0; });
}

void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int distance = 0; distance < size(); ++distance) {
    Run& run = runs_[(thread + distance) % size()];
    for (int task; (task = run.take(distance == 0)) >= 0; ++finished) call_(body_, task, thread);
  }
  if (finished > 0 && (unfinished_ -= finished) == 0 && thread != 0) wakeSleepers();
}

void ThreadPool::work(int thread) {
  for (uint64_t seen = 0;;) {
    waitUntil([&] { return job_ != seen || stopping_; });
    if (stopping_) return;
    seen = job_;
    drain(thread);
  }
}

}  // namespace octavo
