// Where the blocks that share a span's keys leave their means, and how those are merged.
#pragma once

#include "cuda/attention/decode/mean.cuh"

namespace octavo::cuda::decode {

template <typename S>
class Parts {
 public:
  __device__ Parts(const Parameters& parameters, const Task& task, Control& control)
      : parameters_(parameters), task_(task), control_(control) {}

  __device__ void store(const Mean<S>& mean, int tile) const {
    if (isLive(tile)) mean.store(placeOf(task_.work.part, tile));
  }

  // The last block to arrive merges them. If all are sure to be running, the last few wait, and take a tile each.
  __device__ void join() const {
    const int mergers = task_.allRun ? min(task_.tiles(), task_.work.parts) : 1;
    syncAttenders();
    if (threadIdx.x == 0) {
      unsigned* arrivals = parameters_.arrivals + slotOf(0);
      const int last = task_.work.parts - 1, missing = last - countArrival(arrivals, last);
      if (missing > 0 && missing < mergers) awaitZero(arrivals);
      control_.laterArrivals = missing;
    }
    syncAttenders();
    if (control_.laterArrivals >= mergers) return;
#pragma unroll 1
    for (int tile = control_.laterArrivals; isLive(tile); tile += mergers) merge(tile);
  }

 private:
  // Returns the earlier arrivals, whose stores it makes visible. The counter goes from `last` back to zero.
  __device__ static unsigned countArrival(unsigned* counter, unsigned last) {
    unsigned earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(last) : "memory");
    return earlier;
  }

  __device__ static void awaitZero(const unsigned* counter) {
    for (unsigned count = 1; count != 0;) {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    }
  }

  __device__ bool isLive(int tile) const { return queryOf(threadIdx.x, tile, 0) < task_.queries(); }
  __device__ int slotOf(int part) const {
    return (task_.work.firstPart + part) * parameters_.blocksPerPart.value + task_.block;
  }
  __device__ float4* placeOf(int part, int tile) const {
    return parameters_.parts + (slotOf(part) * S::kMostTiles + tile) * Mean<S>::kStoredChunks;
  }

  // In the order of their keys, as one block adds its segments.
  __device__ void merge(int tile) const {
    constexpr int kInFlight = S::kRuns > 2 ? 4 : 8;
    auto mean = Mean<S>::empty();
#pragma unroll 1
    for (int first = 0; first < task_.work.parts; first += kInFlight) {
      Mean<S> parts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++) parts[i].load(placeOf(min(first + i, task_.work.parts - 1), tile));
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        if (first + i >= task_.work.parts) parts[i].largest[0] = parts[i].largest[1] = -INFINITY;
        mean.add(parts[i]);
      }
    }
    mean.write(parameters_, control_, task_, threadIdx.x, tile);
  }

  const Parameters& parameters_;
  const Task& task_;
  Control& control_;
};

}  // namespace octavo::cuda::decode
