// Thin names for PTX instructions. Shared memory is addressed by its 32-bit offset.
#pragma once

#include <cstdint>

// Hopper's own instructions compile to nothing for other cards, which never launch the kernels that need them.
#if __CUDA_ARCH__ == 900
#define HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define HOPPER_ASM(...)
#pragma nv_diag_suppress 177, 549, 550  // what only those instructions use or set
#endif

namespace octavo::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

__device__ inline uint32_t sharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline void letNextKernelStart() { HOPPER_ASM("griddepcontrol.launch_dependents;"); }
__device__ inline void awaitEarlierKernels() { HOPPER_ASM("griddepcontrol.wait;" :: : "memory"); }

__device__ inline void syncThreads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void arriveAt(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void prefetchToL2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Clusters. A barrier counts the threads that have not exited.

__device__ inline void syncCluster() { HOPPER_ASM("barrier.cluster.arrive;\n barrier.cluster.wait;" :: : "memory"); }

__device__ inline uint32_t inClusterBlock(uint32_t address, int block) {
  HOPPER_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

template <typename T>
__device__ const T* inClusterBlock(const T* pointer, int block) {
  HOPPER_ASM("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(block));
  return pointer;
}

// A barrier in shared memory that completes a phase when its arrivals, and any bytes it expects, are in.
struct Barrier {
  uint64_t state;

  __device__ uint32_t address() const { return sharedAddress(this); }
  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    HOPPER_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
  }
  __device__ void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address()) : "memory");
  }
  __device__ void arriveInClusterBlock(int block) {
    HOPPER_ASM("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(inClusterBlock(address(), block)) : "memory");
  }
  __device__ void arriveExpecting(int bytes) {
    HOPPER_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  __device__ void arriveWhenCopiesLand() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  __device__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define OCTAVO_POLL "mbarrier.try_wait"
#else
#define OCTAVO_POLL "mbarrier.test_wait"
#endif
    asm volatile("{ .reg .pred done; again: " OCTAVO_POLL ".parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 :
                 : "r"(address()), "r"(parity)
                 : "memory");
#undef OCTAVO_POLL
  }
};

// A place in a ring of stages. Waiting for `parity ^ 1` passes at once on the first lap.
struct RingCursor {
  int stage = 0;
  int parity = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// Asynchronous copies, 16 bytes a thread.

__device__ inline void copyOrZero(uint32_t target, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(present ? 16 : 0)
               : "memory");
}
__device__ inline void commitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kStillPending>
__device__ void awaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}
__device__ inline void awaitAllCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Hopper's copy engine.

__device__ inline uint64_t cachePolicy(bool readOnce) {
  uint64_t policy;
  if (readOnce) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

__device__ inline void copyBulk(uint32_t target, const void* source, int bytes, Barrier& landed, uint64_t policy) {
  HOPPER_ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
             :
             : "r"(target), "l"(source), "r"(bytes), "r"(landed.address()), "l"(policy)
             : "memory");
}

__device__ inline void prefetchTensorMap(const void* map) { HOPPER_ASM("prefetch.tensormap [%0];" ::"l"(map)); }

__device__ inline void copyBox(uint32_t target, const void* map, int x, int y, Barrier& landed, uint64_t policy) {
  HOPPER_ASM(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" : : "r"(target),
      "l"(map), "r"(x), "r"(y), "r"(landed.address()), "l"(policy) : "memory");
}

// The box lands at the same place, and on the same barrier, in both blocks of a cluster of two.
__device__ inline void copyBoxToPair(uint32_t target, const void* map, int x, int y, Barrier& landed) {
  HOPPER_ASM(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" : : "r"(target),
      "l"(map), "r"(x), "r"(y), "r"(landed.address()), "h"(uint16_t{0b11}) : "memory");
}

// Tensor cores, a warp at a time. Lane l holds rows l / 4 and l / 4 + 8, and columns 2 (l % 4) and the next.

// sums[16 × 8] += a[16 × 16] · b[16 × 8], in bf16.
__device__ inline void multiplyAdd(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four matrices of 8 rows of 16 bytes. Lane l names row l % 8 of matrix l / 8.
__device__ inline void loadMatrices(uint32_t (&out)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}
__device__ inline void loadMatricesTransposed(uint32_t (&out)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

__device__ inline float fastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace octavo::cuda
