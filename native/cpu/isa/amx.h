// Intel's eight tile registers, each of up to 16 rows of 64 bytes. They are written out here because GCC's intrinsics
// do not say that they touch memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace octavo::cpu::amx {

constexpr int kRows = 16;

// A thread must call this before it uses them. Tiles 0 to 5 get only `rows` rows, which shortens the work on them.
inline void configure(uint8_t rows) {
  struct alignas(64) {
    uint8_t palette[16];
    uint16_t rowBytes[16];
    uint8_t rows[16];
  } shapes{{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {rows, rows, rows, rows, rows, rows, kRows, kRows}};
  asm volatile("ldtilecfg %0" ::"m"(shapes));
}

template <int Tile>
void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
void load(const void* source, size_t strideBytes) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(Tile), "r"(source), "r"(strideBytes) : "memory");
}

template <int Tile>
void store(void* target, size_t strideBytes) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(Tile), "r"(target), "r"(strideBytes) : "memory");
}

// In bf16 pairs: Sums[row][lane] += Σ Inputs[row][pair] · Weights[pair][lane].
template <int Sums, int Inputs, int Weights>
void multiplyAdd() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}

}  // namespace octavo::cpu::amx
