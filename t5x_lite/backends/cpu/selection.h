// What a search needs to know of one row of logits.
#pragma once

#include "memory.h"

// It reads the row once, a block at a time. Thousands of tiny terms would be rounded away if each
// were added to the whole.
inline float LogSumExp(const float* logits, int64_t size) {
  constexpr int64_t kBlock = 512;
  float shift = -kInfinity;
  double total = 0;
  auto add = [&](const float* block) {
    Reals largest[4] = {Splat(shift), Splat(shift), Splat(shift), Splat(shift)}, sums = {};
    for (int64_t at = 0; at < kBlock; at += 4 * kLanes) {
      UNROLLED for (int v = 0; v < 4; ++v)
        largest[v] = Max(largest[v], Load(block + at + v * kLanes));
    }
    float top = Largest(Max(Max(largest[0], largest[1]), Max(largest[2], largest[3])));
    if (top == -kInfinity) return;
    if (top != shift) total *= Exp(Splat(shift - top))[0];
    shift = top;
    for (int64_t at = 0; at < kBlock; at += kLanes) {
      Prefetch(uintptr_t(block + at) + 2 * kBlock * sizeof(float));
      sums += Exp(Load(block + at) - top);
    }
    total += Total(sums);
  };
  int64_t first = 0;
  for (; first + kBlock <= size; first += kBlock) add(logits + first);
  float rest[kBlock];
  std::fill(std::copy(logits + first, logits + size, rest), rest + kBlock, -kInfinity);
  add(rest);
  return shift + __builtin_log(total);
}

// The `count` best of the first `size` scores, other than the banned ids: best first, and the lower
// id of a tie first. Places that nothing fills have -infinity.
inline void TopK(const float* scores, int64_t size, const int32_t* banned, int64_t bans,
                 int64_t count, float* values, int32_t* ids) {
  std::fill_n(values, count, -kInfinity);
  std::fill_n(ids, count, 0);
  float bar = -kInfinity;
  for (int64_t first = 0; first < size; first += kLanes) {
    Prefetch(uintptr_t(scores + first) + 1024);
    unsigned over = Over(LoadSome(scores + first, size - first, Splat(-kInfinity)), bar);
    for (; over; over &= over - 1) {
      int64_t id = first + __builtin_ctz(over), place = count - 1;
      if (scores[id] <= bar || std::count(banned, banned + bans, id)) continue;
      for (; place > 0 && values[place - 1] < scores[id]; --place) {
        values[place] = values[place - 1];
        ids[place] = ids[place - 1];
      }
      values[place] = scores[id];
      ids[place] = id;
      bar = values[count - 1];
    }
  }
}
