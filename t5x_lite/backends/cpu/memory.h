// Working memory.
#pragma once

#include <sys/mman.h>

#include <cstdlib>

#include "vectors.h"

constexpr int kCacheLine = 64;

// A buffer that starts on a cache line, and only ever grows. Growing loses its content.
class Scratch {
 public:
  ~Scratch() { std::free(data_); }

  template <typename T>
  T* Get(int64_t count) {
    int64_t bytes = RoundUp(count * sizeof(T) + 1, kCacheLine);
    if (bytes > bytes_) Grow(bytes);
    return static_cast<T*>(data_);
  }

 private:
  NOINLINE void Grow(int64_t bytes) {
    std::free(data_);
    data_ = std::aligned_alloc(kCacheLine, bytes_ = bytes);
    if (!data_) std::abort();
    std::memset(data_, 0, bytes);
  }

  void* data_ = nullptr;
  int64_t bytes_ = 0;
};

// Asks for a line that will be read soon. The address need not be valid. Zen 5 is faster when the
// line goes to the first-level cache, and Zen 3 was tuned with the second.
INLINE void Prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<void*>(address), 0, kLanes == 16 ? 3 : 2);
}

template <typename T>
INLINE void Prefetch(const T* items, int64_t count) {
  for (size_t at = 0; at < count * sizeof(T); at += kCacheLine) Prefetch(uintptr_t(items) + at);
}

#ifdef __linux__

// XLA allocates each program's memory anew, and touching it for the first time in small pages takes
// twenty times as long as writing it again. So, as NumPy does, we ask for huge pages.
inline void PreferHugePages(const void* start, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < kHugePage / 2) return;
  // The range is rounded outwards, as a program's arrays lie side by side in one allocation.
  uintptr_t first = reinterpret_cast<uintptr_t>(start) & -kHugePage;
  uintptr_t end = (reinterpret_cast<uintptr_t>(start) + bytes + kHugePage - 1) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // Only advice: it may fail.
}

// Gives the pages back to Linux, which brings each back as zeros when it is first touched.
// Returns whether it could.
inline bool ZeroLazily(char* start, size_t bytes) {
  constexpr uintptr_t kLargestPage = 64 << 10;
  size_t head = -reinterpret_cast<uintptr_t>(start) % kLargestPage;
  size_t whole = (bytes - head) & -kLargestPage;
  std::memset(start, 0, head);
  std::memset(start + head + whole, 0, bytes - head - whole);
  return madvise(start + head, whole, MADV_DONTNEED) == 0;
}

#else  // macOS has no advice for huge pages, and its MADV_DONTNEED does not promise zeros.

inline void PreferHugePages(const void*, size_t) {}
inline bool ZeroLazily(char*, size_t) { return false; }

#endif
