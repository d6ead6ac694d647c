// Host memory for outputs.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>

namespace ferrule::call {

inline constexpr size_t kAlignment = 64;  // A cache line, and what JAX and IREE need to share.
inline constexpr size_t kHugePage = size_t{2} << 20;

inline uintptr_t align_up(uintptr_t address, size_t alignment) {
  return (address + alignment - 1) & ~(alignment - 1);
}

// First-touch faults on small pages cost as much as a kernel that runs at memory speed.
inline void prefer_huge_pages(void* data, size_t bytes) {
  if (bytes < 2 * kHugePage) return;
  const uintptr_t begin = align_up(reinterpret_cast<uintptr_t>(data), kHugePage);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

// Returns a block for free(), or null. `header` bytes at its start are the caller's, and `data`
// points at `bytes` aligned ones.
inline void* allocate_block(size_t header, size_t bytes, void*& data) {
  const size_t alignment = bytes < 2 * kHugePage ? kAlignment : kHugePage;
  void* block = std::malloc(header + alignment + bytes);
  if (block == nullptr) return nullptr;
  data = reinterpret_cast<void*>(align_up(reinterpret_cast<uintptr_t>(block) + header, alignment));
  prefer_huge_pages(data, bytes);
  return block;
}

}  // namespace ferrule::call
