// What a search needs to know of one row of logits: its log-normaliser and its best ids.
//
// A batch's logits are larger than a core's cache, so they are read only once. That pass notes the
// maximum of each block, and `TopK` returns to only the best few blocks.
#pragma once

#include "memory.h"

constexpr int64_t kLogitsBlock = 256;  // `__init__.py` has the same number.

// Returns log(sum(exp(logits))), and writes each block's maximum. Thousands of tiny terms would be
// rounded away if each were added to the whole, so each block is summed apart.
inline float Summarise(const float* logits, int64_t size, float* maxima) {
  float shift = -__FLT_MAX__;
  double total = 0;
  auto add = [&](const float* block) INLINED {
    Reals largest[4], sums = {};
    UNROLLED for (Reals& each : largest) each = Splat(-kInfinity);
    for (int64_t at = 0; at < kLogitsBlock; at += 4 * kLanes) {
      UNROLLED for (int v = 0; v < 4; ++v) largest[v] =
          Max(Load(block + at + v * kLanes), largest[v]);
    }
    float top = Largest(Max(Max(largest[0], largest[1]), Max(largest[2], largest[3])));
    *maxima++ = top;
    if (__builtin_expect(top > shift, false)) {
      total *= __builtin_exp(double(shift) - top);
      shift = top;
    }
    for (int64_t at = 0; at < kLogitsBlock; at += kLanes) {
      Prefetch(uintptr_t(block + at) + 4096);
      sums += Exp2((Load(block + at) - shift) * kLog2E);
    }
    total += Total(sums);
  };
  int64_t first = 0;
  for (; first + kLogitsBlock <= size; first += kLogitsBlock) add(logits + first);
  if (first < size) {
    float rest[kLogitsBlock];
    std::fill(std::copy(logits + first, logits + size, rest), rest + kLogitsBlock, -kInfinity);
    add(rest);
  }
  return shift + __builtin_log(total);
}

// The `count` best of the first `size` scores, other than the banned ids: best first, and the lower
// id of a tie first. Places that nothing fills have -infinity.
struct TopK {
  const float *scores, *maxima;
  int64_t size;
  const int32_t* banned;
  int64_t bans, count;
  float* values;
  int32_t* ids;

  // The best `count` blocks have that many scores at or over the least of their maxima. If too many
  // of those are banned, it tries again with more blocks.
  void Run() const {
    float floor = kInfinity;
    for (int64_t more = count + 1;; more *= 2) {
      for (int64_t step = 0; step < more && floor > -kInfinity; ++step) floor = MaximumBelow(floor);
      if (FindOver(floor)) return;
    }
  }

 private:
  INLINE float MaximumBelow(float bound) const {
    Reals largest = Splat(-kInfinity);
    for (int64_t at = 0, blocks = Parts(size, kLogitsBlock); at < blocks; at += kLanes) {
      Reals some = LoadSome(maxima + at, blocks - at, largest);
      largest = Max(some < bound ? some : Splat(-kInfinity), largest);
    }
    return Largest(largest);
  }

  INLINE bool IsBanned(int32_t id) const {
    Words found = {};
    for (int64_t at = 0; at < bans; at += kLanes) {
      found |= LoadSome(banned + at, bans - at, -1 - Words{}) == id;
    }
    return Total(Unsigned(found));
  }

  // Returns whether the result is final.
  INLINE bool FindOver(float floor) const {
    std::fill_n(values, count, -kInfinity);
    std::fill_n(ids, count, 0);
    for (int64_t start = 0; start < size; start += kLogitsBlock) {
      if (maxima[start / kLogitsBlock] > floor) Prefetch(scores + start, kLogitsBlock);
    }
    int64_t found = 0;
    for (int64_t start = 0; start < size; start += kLogitsBlock) {
      float bar = std::max(floor, values[count - 1]);
      if (!(maxima[start / kLogitsBlock] > bar)) continue;
      for (int64_t first = start; first < std::min(size, start + kLogitsBlock); first += kLanes) {
        unsigned over = Over(LoadSome(scores + first, size - first, Splat(-kInfinity)), bar);
        for (; over; over &= over - 1) {
          int64_t id = first + __builtin_ctz(over), place = std::min(found, count - 1);
          if (scores[id] <= bar || IsBanned(id)) continue;
          for (; place > 0 && values[place - 1] < scores[id]; --place) {
            values[place] = values[place - 1];
            ids[place] = ids[place - 1];
          }
          values[place] = scores[id], ids[place] = id, ++found;
          bar = std::max(floor, values[count - 1]);
        }
      }
    }
    return found >= count || floor == -kInfinity;
  }
};
