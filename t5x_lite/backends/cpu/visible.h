// Finds the cache entries that a block of queries can see.
#pragma once

#include "tiles.h"

// A bias below this hides its entry.
constexpr float kHidden = -1e9f;
constexpr int64_t kBlockQueries = 192;

// What no query sees is never read: padding, a prefill's future, and most of what beams wrote.
// A thread can hold one of these at a time.
struct VisibleEntries {
  NOINLINE VisibleEntries(Rows<const float> bias, int64_t queries, int64_t entries)
      : queries(queries), entries(entries) {
    thread_local Scratch scratch;
    int64_t groups = Parts(entries, kLanes);
    listed = scratch.Get<int32_t>((groups + 1) * kLanes + groups);
    unsigned* seen = reinterpret_cast<unsigned*>(listed + (groups + 1) * kLanes);
    Mark(bias, seen, groups);
    for (int64_t group = 0; group < groups; ++group) {
      int32_t first = group * kLanes;
      if (seen[group] == kAll) {
        Store(listed + count, first + LaneNumbers(EachLane()));
        count += kLanes;
        continue;
      }
      for (unsigned left = seen[group]; left; left &= left - 1) {
        listed[count++] = first + __builtin_ctz(left);
      }
    }
    Store(listed + count, (count ? listed[count - 1] : 0) - Words{});
    for (int64_t query = 0; query < queries; ++query) {
      reach[query] = query && !bias.stride ? reach[0] : Reach(bias[query]);
    }
  }

  bool IsDense() const { return count && listed[count - 1] == count - 1; }

  // Copies each row's bias of the first `size` listed entries, and pads it with a hidden vector. It
  // prefetches the rows that follow, which are the next tile's or the next head's.
  INLINE void Gather(Rows<const float> bias, int64_t rows, int64_t size, Rows<float> out) const {
    const int32_t *from = listed, start = from[0], span = from[size - 1] - start + 1;
    for (int64_t r = 0; r < rows; ++r) {
      const float* row = bias[r];
      float* to = out[r];
      _Pragma("GCC unroll 4") for (int64_t e = 0; e < size; ++e) to[e] = row[from[e]];
      Store(to + size, Splat(-kInfinity));
      if (bias.stride) Prefetch(bias[rows + r] + start, span);
    }
  }

  int64_t queries, entries, count = 0;
  int32_t* listed;               // In order. A vector of copies of the last one follows.
  int32_t reach[kBlockQueries];  // Each query sees none of the listed entries from here on.

 private:
  static constexpr unsigned kAll = (1u << kLanes) - 1;

  // Sets a bit for each entry that some query sees.
  INLINE void Mark(Rows<const float> bias, unsigned* seen, int64_t groups) const {
    std::fill_n(seen, groups, 0);
    int64_t settled = 0;
    for (int64_t row = bias.stride ? queries - 1 : 0; row >= 0 && settled < groups; row -= 4) {
      const float* from[4];  // Memory answers faster when several rows are read side by side.
      UNROLLED for (int r = 0; r < 4; ++r) from[r] = bias[std::max<int64_t>(row - r, 0)];
      for (int64_t group = settled, size = entries; group < groups; ++group) {
        int64_t first = group * kLanes;
        Reals most = Splat(kHidden);
        UNROLLED for (int r = 0; r < 4; ++r) most =
            Max(LoadSome(from[r] + first, size - first, most), most);
        seen[group] |= Over(most, kHidden);
      }
      while (settled < groups && seen[settled] == kAll) ++settled;
    }
  }

  INLINE int64_t Reach(const float* bias) const {
    for (int64_t at = count ? listed[count - 1] / kLanes * kLanes : -1; at >= 0; at -= kLanes) {
      if (unsigned seen = Over(LoadSome(bias + at, entries - at, Splat(kHidden)), kHidden)) {
        int32_t end = at + 32 - __builtin_clz(seen);
        return IsDense() ? end : std::lower_bound(listed, listed + count, end) - listed;
      }
    }
    return 0;
  }
};
