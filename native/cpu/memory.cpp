#include "cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <new>
#include <stdexcept>

namespace octavo {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kRegionBytes = 64 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kSmallestMappedBytes = 1 << 30;  // The sanitizer fences only the heap.
#else
constexpr size_t kSmallestMappedBytes = 64 << 10;
#endif

Allocation allocateOnHeap(size_t bytes) {
  static constexpr std::align_val_t kAlignment{256};
  return {std::memset(::operator new(bytes, kAlignment), 0, bytes),
          [](void* data) { ::operator delete(data, kAlignment); }};
}

Allocation mapRegion(size_t bytes) {
  const size_t length = bytes + kHugePage;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::runtime_error("out of memory: cannot map " + std::to_string(bytes) + " bytes");
#ifdef MADV_HUGEPAGE
  madvise(base, length, MADV_HUGEPAGE);
#endif
  return {reinterpret_cast<void*>(roundUp<uintptr_t>(reinterpret_cast<uintptr_t>(base), kHugePage)),
          [=](void*) { munmap(base, length); }};
}

}  // namespace

Allocation PageAllocator::allocate(size_t bytes) {
  if (bytes < kSmallestMappedBytes) return allocateOnHeap(bytes);
  if (bytes > kRegionBytes / 2) return mapRegion(bytes);
  bytes = roundUp<size_t>(bytes, sysconf(_SC_PAGESIZE));
  if (!region_ || used_ + bytes > kRegionBytes) {
    region_ = mapRegion(kRegionBytes);
    used_ = 0;
  }
  void* data = static_cast<char*>(region_.get()) + used_;
  used_ += bytes;
  // A freed buffer gives its pages back at once. Its addresses go when the whole region is free.
  return {data, [region = region_, bytes](void* pages) { madvise(pages, bytes, MADV_DONTNEED); }};
}

MemoryInfo machineMemory() {
  const size_t total = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  constexpr std::string_view kLabel = "MemAvailable:";
  std::ifstream file("/proc/meminfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(kLabel)) return {std::stoull(line.substr(kLabel.size())) * 1024, total};
  }
  return {total, total};
}

}  // namespace octavo
