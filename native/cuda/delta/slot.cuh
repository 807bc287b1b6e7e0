// What a slot holds for one head.
#pragma once

#include "core/ops/delta.h"
#include "cuda/numeric.cuh"

namespace octavo::cuda {

template <int kSize>
__device__ bf16* recentInput(const DeltaOp& op, int slot, int head, int row, int part) {
  return op.recentInputs.row<bf16>(slot) + ((head * kDeltaRecentRows + row) * kDeltaParts + part) * kSize;
}

template <int kSize>
__device__ float* stateOf(const DeltaOp& op, int slot, int head) {
  return op.states.row<float>(slot) + head * kSize * kSize;
}

// What a row does to the state: S ← diag(decays) · S + keys · changesᵀ.
template <int kSize>
struct alignas(16) Update {
  float decays[kSize], keys[kSize], changes[kSize];
};

// Decoding is bound by moving the state, and an update is far smaller. So most rows save only their update, and whoever
// reads the state applies those first, which gives the same bits. Heads take turns at saving the state itself.
template <int kSize>
struct Deferred {
  // The rows that have been decoded in place, one a step, since anything else filled the slot.
  unsigned age;
  unsigned padding[kDeltaDeferredHeader - 1];
  Update<kSize> updates[kDeltaDeferredRows];

  __device__ static Deferred& of(const DeltaOp& op, int slot, int head) {
    return reinterpret_cast<Deferred*>(op.deferred.row<float>(slot))[head];
  }

  __device__ static int countAt(unsigned age, int head) { return min(age, (age + head) % (kDeltaDeferredRows + 1)); }
};
static_assert(sizeof(Deferred<16>) == deltaDeferredColumns(16) * sizeof(float));

}  // namespace octavo::cuda
