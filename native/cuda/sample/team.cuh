// The blocks that share one row of logits: a cluster on Hopper, and a single block elsewhere.
#pragma once

#include "cuda/reduce.cuh"

namespace octavo::cuda {

constexpr int kTeamThreads = 1024;
constexpr int kLargestTeam = 8;

// A row, and what a draw sees of it. The bitmaps are in shared memory, with a bit for each token that the block owns.
struct Logits {
  const float* values;
  const uint32_t* mask = nullptr;     // a token without its bit counts as -Infinity
  const uint32_t* changed = nullptr;  // a token with its bit has its value in `changes`
  const float* changes = nullptr;

  // `run` holds four tokens from `token` on, and `bit` is that token's place in the bitmaps.
  __device__ float4 adjust(float4 run, int token, unsigned bit) const {
    if (const uint32_t bits = changed ? changed[bit / 32] >> bit % 32 & 15 : 0) {
      const float4 others = __ldcg(reinterpret_cast<const float4*>(changes + token));  // through L2, where atomics land
#pragma unroll
      for (int i = 0; i < 4; i++) (&run.x)[i] = bits >> i & 1 ? (&others.x)[i] : (&run.x)[i];
    }
    if (!mask) return run;
    const uint32_t bits = mask[bit / 32] >> bit % 32;
#pragma unroll
    for (int i = 0; i < 4; i++) (&run.x)[i] = bits >> i & 1 ? (&run.x)[i] : -INFINITY;
    return run;
  }
};

struct Sums {
  float first = 0, second = 0;

  __device__ void add(float toFirst, float toSecond) { first += toFirst, second += toSecond; }
  __device__ Sums ofWarp() const { return {reduceLanes(first, Sum{}), reduceLanes(second, Sum{})}; }
};

class Team {
 public:
  __device__ Team(int size, int vocabulary) : size(size), member(blockIdx.x % size), vocabulary(vocabulary) {
    const int share = roundUp(ceilDivide(vocabulary, size), kWarp);
    firstToken = min(member * share, vocabulary);
    endToken = min(firstToken + share, vocabulary);
    if (size == 1) return;
    if (threadIdx.x < 2) mailbox().filled[threadIdx.x].initialize(1);
    meetCluster();
  }

  __device__ bool leads() const { return member == 0 && threadIdx.x == 0; }
  __device__ bool owns(int token) const { return token >= firstToken && token < endToken; }

  __device__ int bitWords() const { return ceilDivide(endToken - firstToken, 32); }

  __device__ void synchronize() const { size > 1 ? syncCluster() : __syncthreads(); }

  template <typename T>
  __device__ const T& ofMember(const T& shared, int other) const {
    return size > 1 ? *inClusterBlock(&shared, other) : shared;
  }

  // Calls visit(first token, adjusted logits, logits as given) for this thread's runs of four, in ascending order.
  // Past the vocabulary both are -Infinity. Five loads in flight take the largest team through most vocabularies at
  // once; a long visit wants fewer copies.
  template <int kInFlight = 5, typename Visit>
  __device__ void eachRun(Logits logits, Visit visit) const {
    constexpr int kStride = 4 * kTeamThreads;
#pragma unroll 1
    for (int first = firstToken + 4 * threadIdx.x; first < endToken; first += kInFlight * kStride) {
      float4 runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const int token = first + i * kStride;
        if (token < endToken) runs[i] = __ldcg(reinterpret_cast<const float4*>(logits.values + token));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const int token = first + i * kStride;
        if (token >= endToken) break;
        if (token + 4 > endToken) {
#pragma unroll
          for (int j = 1; j < 4; j++) (&runs[i].x)[j] = token + j < endToken ? (&runs[i].x)[j] : -INFINITY;
        }
        visit(token, logits.adjust(runs[i], token, token - firstToken), runs[i]);
      }
    }
  }

  // The same, a token at a time.
  template <typename Visit>
  __device__ void forEach(Logits logits, Visit visit) const {
    eachRun(logits, [&](int token, float4 adjusted, float4 given) {
#pragma unroll
      for (int i = 0; i < 4; i++) visit(token + i, (&adjusted.x)[i], (&given.x)[i]);
    });
  }

  // Gives every thread the team's result. value.ofWarp() gives a warp's, which T{} must not change.
  //
  // Blocks send their results to each other, since a cluster barrier's fence would take longer than all the rest.
  // So once a block is past its last reduction, no other has business with its shared memory.
  template <typename T>
  __device__ T reduce(T value) {
    static_assert(sizeof(T) <= sizeof(Letter));
    const int lane = threadIdx.x % kWarp, side = turn_ % 2;
    Mailbox& box = mailbox();
    value = value.ofWarp();
    if (lane == 0) memcpy(&box.fromWarps[threadIdx.x / kWarp], &value, sizeof(T));
    __syncthreads();
    if (threadIdx.x < kWarp) {
      memcpy(&value, &box.fromWarps[lane], sizeof(T));
      value = value.ofWarp();
      Letter letter{};
      memcpy(&letter, &value, sizeof(T));
      if (size == 1) {
        if (lane == 0) box.fromMembers[side][0] = letter;
      } else if (lane < size) {
        if (lane == 0) box.filled[side].arriveExpecting(size * sizeof(Letter));
        sendAcrossCluster(inClusterBlock(sharedAddress(&box.fromMembers[side][member]), lane), letter.values,
                          inClusterBlock(box.filled[side].address(), lane));
      }
    }
    size > 1 ? box.filled[side].wait(turn_ / 2 % 2) : __syncthreads();
    turn_++;
    value = {};
    if (lane < size) memcpy(&value, &box.fromMembers[side][lane], sizeof(T));
    __syncwarp();
    return value.ofWarp();
  }

  const int size, member, vocabulary;
  int firstToken, endToken;

 private:
  using Letter = Run<float, 4>;

  // Its sides alternate: no block gets more than one reduction ahead of another.
  struct Mailbox {
    Letter fromWarps[kTeamThreads / kWarp], fromMembers[2][kLargestTeam];
    Barrier filled[2];
  };

  __device__ static Mailbox& mailbox() {
    __shared__ Mailbox storage;
    return storage;
  }

  int turn_ = 0;
};

}  // namespace octavo::cuda
