// Products of fragments in registers with a CoreTile in shared memory, a warp or a warpgroup at a time.
#pragma once

#include "cuda/delta/chunk.cuh"
#include "cuda/wgmma.cuh"

namespace octavo::cuda {

struct WarpProducts {
  template <int kDepth, int kWidth, bool kTransposed>
  __device__ static void start(float (&sums)[kWidth / 8][4], const Fragment (&left)[kDepth / kFragmentSize],
                               const CoreTile<kDepth, kWidth, kTransposed>& right) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int step = 0; step < kDepth / kFragmentSize; step++) {
#pragma unroll
      for (int run = 0; run < kWidth / 8; run += 2) {
        const uint32_t row = sharedAddress(&right.cores[2 * step + lane / 8 % 2][run + lane / 16].rows[lane % 8]);
        uint32_t cores[4];
        kTransposed ? loadMatricesTransposed(cores, row) : loadMatrices(cores, row);
        multiplyAdd(sums[run], left[step], cores[0], cores[1]);
        multiplyAdd(sums[run + 1], left[step], cores[2], cores[3]);
      }
    }
  }

  template <int kStillPending, int kRuns>
  __device__ static void await(float (&)[kRuns][4]) {}

  // A fragment's columns become the rows of 16 bytes that rowOf(column, half of its rows) names.
  template <typename RowOf>
  __device__ static void storeTransposed(const Fragment& fragment, RowOf rowOf) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      uint32_t pair;
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(fragment[i]));
      reinterpret_cast<uint32_t*>(rowOf(i / 2 * 8 + lane / 4, i % 2))[lane % 4] = pair;
    }
  }
};

struct WarpgroupProducts {
  template <int kDepth, int kWidth, bool kTransposed>
  __device__ static void start(float (&sums)[kWidth / 8][4], const Fragment (&left)[kDepth / kFragmentSize],
                               const CoreTile<kDepth, kWidth, kTransposed>& right) {
    // In units of 16 bytes, a descriptor has the address, then the steps between cores along the depth and the width.
    constexpr uint32_t kDepthStride = sizeof(right.cores[0]) / 16, kWidthStride = sizeof(right.cores[0][0]) / 16;
    const uint32_t first = sharedAddress(&right) / 16 % (1 << 14) | kDepthStride << 16;
    beginProducts();
#pragma unroll
    for (int step = 0; step < kDepth / kFragmentSize; step++) {
      const Fragment& a = left[step];
      const uint64_t descriptor = uint64_t{kWidthStride} << 32 | (first + 2 * step * kDepthStride);
      // clang-format off
#define CORE_PRODUCT(columns, N, operands, transposed) \
  HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" NAMES_##N "}, " operands ", 1, 1, 1, " \
             transposed ";" : SUMS_##N(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), \
             "n"(int{kTransposed}))
      if constexpr (kWidth == 64) {
        CORE_PRODUCT(64, 32, "{%32,%33,%34,%35}, %36", "%37");
      } else {
        CORE_PRODUCT(128, 64, "{%64,%65,%66,%67}, %68", "%69");
      }
#undef CORE_PRODUCT
      // clang-format on
    }
    commitProducts();
  }

  // Until at most so many later products are still running.
  template <int kStillPending, int kRuns>
  __device__ static void await(float (&sums)[kRuns][4]) {
    awaitProducts<kStillPending>();
    pin(sums);
  }

  template <typename RowOf>
  __device__ static void storeTransposed(const Fragment& fragment, RowOf rowOf) {
    const int lane = threadIdx.x % kWarp;
    HOPPER_ASM("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                   sharedAddress(rowOf(lane / 16 * 8 + lane % 8, lane / 8 % 2))),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]) : "memory");
  }
};

}  // namespace octavo::cuda
