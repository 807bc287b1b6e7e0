// Hands out tasks. A block starts with the one of its own index, and draws more as long as any are left.
#pragma once

#include "cuda/attention/decode/parameters.cuh"

namespace octavo::cuda::decode {

// The feeding warp works out the next task while the others still attend to the last, and posts it to them. They
// leave it in shared memory, which spares their registers.
class TaskQueue {
 public:
  // The block must synchronise before it uses the queue.
  __device__ TaskQueue(const Parameters& parameters, Control& control)
      : parameters_(parameters), control_(control), count_(parameters.taskCount()) {
    if (threadIdx.x == 0) control.posted.initialize(1), control.taken.initialize(1);
  }

  // For the feeding warp. Each task leads to one draw, so the last draw leaves the counter at zero.
  __device__ void post(auto feed) {
    const bool leads = threadIdx.x % kWarp == 0;
#pragma unroll 1
    for (int index = blockIdx.x, parity = 0; blockIdx.x < count_; parity ^= 1) {
      const bool none = index >= count_;
      const Task task(parameters_, none ? blockIdx.x : index);
      control_.taken.wait(parity ^ 1);
      if (leads) control_.tasks[parity] = task, control_.finished = none, control_.posted.arrive();
      if (none) return;
      if (task.heads > 0) feed(task);
      if (count_ <= gridDim.x) return;
      awaitEarlierKernels();
      index = uniform(leads ? gridDim.x + atomicInc(parameters_.draws, count_ - 1) : 0);
    }
  }

  // For the attending warps.
  __device__ void take(auto attend) {
#pragma unroll 1
    for (int parity = 0; blockIdx.x < count_; parity ^= 1) {
      control_.posted.wait(parity);
      if (control_.finished) return;
      syncAttenders();  // all have left the last task
      if (threadIdx.x == 0) control_.taken.arrive();
      if (control_.tasks[parity].heads > 0) attend(control_.tasks[parity]);
      if (count_ <= gridDim.x) return;
    }
  }

 private:
  const Parameters& parameters_;
  Control& control_;
  const int count_;
};

}  // namespace octavo::cuda::decode
