// XLA allocates each program's memory anew, and touching it for the first time in small pages takes
// twenty times as long as writing it again. So, as NumPy does, we ask for huge pages.
#pragma once

#include <sys/mman.h>

#include <cstdint>

inline void PreferHugePages(const void* start, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  uintptr_t first = (reinterpret_cast<uintptr_t>(start) + kHugePage - 1) & -kHugePage;
  uintptr_t end = (reinterpret_cast<uintptr_t>(start) + bytes) & -kHugePage;
  if (first >= end) return;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // Only advice: it may fail.
}
