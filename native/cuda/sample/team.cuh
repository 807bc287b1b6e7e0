// The blocks that share one row of logits: a cluster on Hopper, and a single block elsewhere.
#pragma once

#include "cuda/reduce.cuh"

namespace octavo::cuda {

constexpr int kTeamThreads = 1024;
constexpr int kLargestTeam = 8;

struct Logits {
  const float* values;
  // Shared memory with a bit for each token that the block owns. A token without its bit counts as -Infinity.
  const uint32_t* mask = nullptr;
};

class Team {
 public:
  __device__ Team(int size, int vocabulary) : size(size), member(blockIdx.x % size) {
    const int share = roundUp(ceilDivide(vocabulary, size), kWarp);
    firstToken = min(member * share, vocabulary);
    endToken = min(firstToken + share, vocabulary);
  }

  __device__ bool leads() const { return member == 0 && threadIdx.x == 0; }
  __device__ bool owns(int token) const { return token >= firstToken && token < endToken; }

  __device__ int bitWords() const { return ceilDivide(endToken - firstToken, 32); }

  __device__ void synchronize() const { size > 1 ? syncCluster() : __syncthreads(); }

  template <typename T>
  __device__ const T& ofMember(const T& shared, int other) const {
    return size > 1 ? *inClusterBlock(&shared, other) : shared;
  }

  // Calls visit(token, logit) for this thread's tokens. It reads through L2, where atomics land.
  template <typename Visit>
  __device__ void forEach(Logits logits, Visit visit) const {
    constexpr int kInFlight = 4, kStride = 4 * kTeamThreads;
    for (int first = firstToken + 4 * threadIdx.x; first < endToken; first += kInFlight * kStride) {
      float4 runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        if (first + i * kStride < endToken)
          runs[i] = __ldcg(reinterpret_cast<const float4*>(logits.values + first + i * kStride));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        if (!logits.mask || first + i * kStride >= endToken) continue;
        const uint32_t bits = logits.mask[(first + i * kStride - firstToken) / 32] >> first % 32;
#pragma unroll
        for (int j = 0; j < 4; j++) (&runs[i].x)[j] = bits >> j & 1 ? (&runs[i].x)[j] : -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < 4 * kInFlight; i++) {
        const int token = first + i / 4 * kStride + i % 4;
        if (token < endToken) visit(token, (&runs[i / 4].x)[i % 4]);
      }
    }
  }

  // As reduceBlock, over the team. Slots alternate, so one barrier a call is enough.
  template <typename T, typename Combine>
  __device__ T reduce(T value, Combine combine) {
    value = reduceBlock(value, combine);
    if (size == 1) return value;
    static_assert(sizeof(T) <= sizeof(uint4));
    T& slot = reinterpret_cast<T&>(slots()[turn_++ % 2]);
    if (threadIdx.x == 0) slot = value;
    syncCluster();
    const int other = threadIdx.x % kLargestTeam;
    return reduceLanes<kLargestTeam>(other < size ? ofMember(slot, other) : T{}, combine);
  }

  const int size, member;
  int firstToken, endToken;

 private:
  __device__ static uint4* slots() {
    __shared__ uint4 storage[2];
    return storage;
  }

  int turn_ = 0;
};

}  // namespace octavo::cuda
