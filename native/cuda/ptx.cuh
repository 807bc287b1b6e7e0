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

// The warp's value as lane 0 has it. The compiler then keeps it, in a uniform register, where it would
// otherwise work it out again inside loops.
__device__ inline uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// The launch's shared memory. Its address comes from a slow special register, hence `uniform`.
__device__ inline uint8_t* dynamicSharedMemory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return static_cast<uint8_t*>(__cvta_shared_to_generic(uniform(sharedAddress(memory))));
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

// The same, but ordering no memory, which saves a fence as wide as the card.
__device__ inline void meetCluster() {
  HOPPER_ASM("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" :: : "memory");
}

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

// The address comes from inClusterBlock.
__device__ inline void arriveAcrossCluster(uint32_t barrier, bool arrives) {
  HOPPER_ASM("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" : : "r"(barrier),
             "r"(int{arrives}) : "memory");
}

// Both addresses come from inClusterBlock. The barrier counts the bytes.
__device__ inline void sendAcrossCluster(uint32_t target, const float (&values)[4], uint32_t barrier) {
  HOPPER_ASM(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];" : : "r"(target),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier) : "memory");
}

// A place in a ring of stages. Waiting for `parity ^ 1` passes at once on the first lap.
struct RingCursor {
  int stage = 0;
  int parity = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// Asynchronous copies of a chunk of 16 bytes, or of a word.

__device__ inline void copyOrZero(uint32_t target, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(present ? 16 : 0)
               : "memory");
}
__device__ inline void copyOrZero(uint32_t target, const void* source, bool present, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               :
               : "r"(target), "l"(source), "r"(present ? 16 : 0), "l"(policy)
               : "memory");
}
__device__ inline void copyWord(uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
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

// The bytes land at the same place, and on the same barrier, in both blocks of a cluster of two.
__device__ inline void copyBulkToPair(uint32_t target, const void* source, int bytes, Barrier& landed) {
  HOPPER_ASM(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" : : "r"(target),
      "l"(source), "r"(bytes), "r"(landed.address()), "h"(uint16_t{0b11}) : "memory");
}

__device__ inline void storeBulk(void* target, uint32_t source, int bytes) {
  HOPPER_ASM(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n cp.async.bulk.commit_group;" : : "l"(target),
      "r"(source), "r"(bytes) : "memory");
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

__device__ inline void storeBox(const void* map, int x, int y, uint32_t source) {
  HOPPER_ASM("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n cp.async.bulk.commit_group;"
             :
             : "l"(map), "r"(x), "r"(y), "r"(source)
             : "memory");
}
__device__ inline void awaitStoresRead() { HOPPER_ASM("cp.async.bulk.wait_group.read 0;" :: : "memory"); }

// The copy engine and wgmma read shared memory by another path than ordinary stores and cp.async write it.
__device__ inline void exposeToAsyncUnits() { HOPPER_ASM("fence.proxy.async.shared::cta;" :: : "memory"); }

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

// The same for two matrices.
__device__ inline void loadMatricesTransposed(uint32_t (&out)[2], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
               : "=r"(out[0]), "=r"(out[1])
               : "r"(row)
               : "memory");
}
__device__ inline void storeMatricesTransposed(uint32_t row, const uint32_t (&in)[2]) {
  HOPPER_ASM("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1,%2};" ::"r"(row), "r"(in[0]),
             "r"(in[1]) : "memory");
}

}  // namespace octavo::cuda
