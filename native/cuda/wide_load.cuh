// For threads that read short pieces of what their neighbours read too.
#pragma once

#include <cstring>

namespace octavo::cuda {

// Loads 16 bytes, and has L2 fetch all 256 around them at once. Memory delivers pieces of 64 a fifth more slowly.
template <typename T>
__device__ T loadWithNeighbours(const T* source) {
  static_assert(sizeof(T) == sizeof(uint4));
  uint4 words;
  asm volatile("ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(source));
  T value;
  memcpy(&value, &words, sizeof(T));
  return value;
}

}  // namespace octavo::cuda
