// Hopper's asynchronous tensor-core products, issued by a warpgroup of four warps.
#pragma once

#include "cuda/numeric.cuh"
#include "cuda/ptx.cuh"

namespace octavo::cuda {

constexpr int kWarpgroup = 4 * kWarp;
constexpr int kWarpgroupRows = 64;
constexpr int kProductDepthBytes = 32;

// An operand in shared memory: rows of 128 swizzled bytes, in runs of 8 rows that start on 1024-byte boundaries.
class Operand {
 public:
  // To read it transposed, a row is one step along K, and columns go on in slabs `slabBytes` apart.
  __device__ explicit Operand(uint32_t address, int slabBytes = 0)
      : low_(address / 16 % (1 << 14) | slabBytes / 16 << 16) {}

  __device__ Operand operator+(uint32_t bytes) const {
    Operand moved = *this;
    moved.low_ += bytes / 16;
    return moved;
  }

  __device__ uint64_t descriptor() const {
    constexpr uint32_t kSwizzle128 = 1 << 30, kRunStride = 1024 / 16;
    uint64_t descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low_), "n"(kSwizzle128 | kRunStride));
    return descriptor;
  }

 private:
  uint32_t low_;
};

// An operand with no swizzle: blocks of 8 rows by 16 bytes follow each other along K, and runs of 8 rows lie
// `runBytes` apart.
struct PlainOperand {
  uint32_t address, runBytes;

  __device__ uint64_t descriptor() const {
    constexpr uint32_t kBlockStride = 128 / 16;
    return address / 16 % (1 << 14) | kBlockStride << 16 | uint64_t{runBytes / 16} << 32;
  }
};

__device__ inline void beginProducts() { HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
__device__ inline void commitProducts() { HOPPER_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }
template <int kStillPending>
__device__ void awaitProducts() {
  HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// The compiler does not know that products write their sums later. This keeps it from moving their uses.
template <int N>
__device__ void pin(float (&sums)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; i++) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// Likewise, an operand in registers must be ready before beginProducts().
__device__ inline void pinWords(uint32_t (&words)[4]) {
  asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])::"memory");
}

template <int kRegisters>
__device__ void growRegisters() {
  HOPPER_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ void shrinkRegisters() {
  HOPPER_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Two warpgroups that start their products in turn keep the tensor cores busy: one's run while the other works
// on its results. Both must take the same number of turns.
class Turns {
 public:
  __device__ explicit Turns(int group) : group_(group) {
    if (group == 1) pass();
  }
  __device__ ~Turns() {
    if (group_ == 0) take();
  }
  __device__ void take() const { syncThreads(kFirstBarrier + group_, 2 * kWarpgroup); }
  __device__ void pass() const { arriveAt(kFirstBarrier + 1 - group_, 2 * kWarpgroup); }

 private:
  static constexpr int kFirstBarrier = 3;
  const int group_;
};

// PTX names every register of the sums. They come first among the operands, so the others start at %N.
// clang-format off
#define NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TEN_NAMES(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19" TEN_NAMES(2) ",%30,%31"
#define NAMES_64 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39" TEN_NAMES(4) TEN_NAMES(5) ",%60,%61,%62,%63"
#define NAMES_96 NAMES_64 ",%64,%65,%66,%67,%68,%69" TEN_NAMES(7) TEN_NAMES(8) ",%90,%91,%92,%93,%94,%95"
#define NAMES_128 NAMES_96 ",%96,%97,%98,%99" TEN_NAMES(10) TEN_NAMES(11) ",%120,%121,%122,%123,%124,%125,%126,%127"
#define NAMES_48 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_80 NAMES_64 ",%64,%65,%66,%67,%68,%69" TEN_NAMES(7)
#define NAMES_112 NAMES_96 ",%96,%97,%98,%99" TEN_NAMES(10) ",%110,%111"
#define SUMS_4(i) "+f"(sums[(i) / 4][0]), "+f"(sums[(i) / 4][1]), "+f"(sums[(i) / 4][2]), "+f"(sums[(i) / 4][3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_96(i) SUMS_64(i), SUMS_32(i + 64)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
#define SUMS_48(i) SUMS_32(i), SUMS_16(i + 32)
#define SUMS_80(i) SUMS_64(i), SUMS_16(i + 64)
#define SUMS_112(i) SUMS_96(i), SUMS_16(i + 96)
#define PRODUCT(shape, N, operands, keep, flags) \
  HOPPER_ASM("{ .reg .pred keep; setp.ne.b32 keep, " keep ", 0; wgmma.mma_async.sync.aligned." shape \
             " {" NAMES_##N "}, " operands ", keep, " flags "; }" : SUMS_##N(0) : "l"(a.descriptor()), \
             "l"(b.descriptor()), "r"(int{accumulate}))
// sums[64 × columns] (+)= a[64 × 32 bytes] · b[columns × 32 bytes]ᵀ. Warp w has rows 16 w on, and each run of
// four sums is laid out as in multiplyAdd.
#define DEFINE_PRODUCT(columns, N, operands, keep) \
  template <typename Element> \
  __device__ void multiplyAsync(float (&sums)[N / 4][4], Operand a, Operand b, bool accumulate) { \
    if constexpr (sizeof(Element) == 1) { \
      PRODUCT("m64n" #columns "k32.f32.e4m3.e4m3", N, operands, keep, "1, 1"); \
    } else { \
      PRODUCT("m64n" #columns "k16.f32.bf16.bf16", N, operands, keep, "1, 1, 0, 0"); \
    } \
  }
DEFINE_PRODUCT(16, 8, "%8, %9", "%10")
DEFINE_PRODUCT(32, 16, "%16, %17", "%18")
DEFINE_PRODUCT(64, 32, "%32, %33", "%34")
DEFINE_PRODUCT(96, 48, "%48, %49", "%50")
DEFINE_PRODUCT(128, 64, "%64, %65", "%66")
DEFINE_PRODUCT(160, 80, "%80, %81", "%82")
DEFINE_PRODUCT(192, 96, "%96, %97", "%98")
DEFINE_PRODUCT(224, 112, "%112, %113", "%114")
DEFINE_PRODUCT(256, 128, "%128, %129", "%130")
// The same in f8, in two more forms. In registers, lane l has bytes 4 (l % 4) on of rows l / 4 and l / 4 + 8 of `a`,
// then those 16 further. A sparse `a` meets 64 bytes of b: the 2 of each 4 that `places` names.
#define F8_PRODUCT(kind, shape, N, operands, keep, ...) \
  HOPPER_ASM("{ .reg .pred keep; setp.ne.b32 keep, " keep ", 0; wgmma.mma_async." kind "sync.aligned." shape \
             ".f32.e4m3.e4m3 {" NAMES_##N "}, " operands ", keep, 1, 1; }" : SUMS_##N(0) : "r"(int{accumulate}), \
             "l"(b.descriptor()), __VA_ARGS__)
#define DEFINE_F8_PRODUCTS(columns, N, bName, first, second, third, fourth) \
  __device__ inline void multiplyAsync(float (&sums)[N / 4][4], const uint32_t (&a)[4], Operand b, bool accumulate) { \
    F8_PRODUCT("", "m64n" #columns "k32", N, "{%" #first ",%" #second ",%" #third ",%" #fourth "}, %" #bName, "%" #N, \
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
  } \
  __device__ inline void multiplySparseAsync(float (&sums)[N / 4][4], PlainOperand a, uint32_t places, Operand b, \
                                             bool accumulate) { \
    F8_PRODUCT("sp.", "m64n" #columns "k64", N, "%" #first ", %" #bName ", %" #second ", 0", "%" #N, \
               "l"(a.descriptor()), "r"(places)); \
  }
DEFINE_F8_PRODUCTS(16, 8, 9, 10, 11, 12, 13)
DEFINE_F8_PRODUCTS(32, 16, 17, 18, 19, 20, 21)
DEFINE_F8_PRODUCTS(64, 32, 33, 34, 35, 36, 37)
DEFINE_F8_PRODUCTS(128, 64, 65, 66, 67, 68, 69)
DEFINE_F8_PRODUCTS(192, 96, 97, 98, 99, 100, 101)
DEFINE_F8_PRODUCTS(256, 128, 129, 130, 131, 132, 133)
// sums[64 × columns] += a[64 × 16] · b[16 × columns] in bf16, with `a` as in multiplyAdd and `b` transposed.
#define DEFINE_REGISTER_PRODUCT(columns, N, operands) \
  __device__ inline void multiplyAddAsync(float (&sums)[N / 4][4], const uint32_t (&a)[4], Operand b) { \
    HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" NAMES_##N "}, " operands \
               ", 1, 1, 1, 1;" : SUMS_##N(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
               "l"(b.descriptor())); \
  }
DEFINE_REGISTER_PRODUCT(64, 32, "{%32,%33,%34,%35}, %36")
DEFINE_REGISTER_PRODUCT(128, 64, "{%64,%65,%66,%67}, %68")
// clang-format on

}  // namespace octavo::cuda
