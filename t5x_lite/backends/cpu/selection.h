// What a search needs to know of one row of logits, whose length is a multiple of 16.
#pragma once

#include "vectors.h"

inline float LogSumExp(const float* logits, int64_t size) {
  Reals even = Splat(-INFINITY), odd = even;
  for (int64_t at = 0; at < size; at += 16) {
    even = Max(even, Load(logits + at));
    odd = Max(odd, Load(logits + at + 8));
  }
  float shift = Largest(Max(even, odd));
  // Thousands of tiny terms would be rounded away if each were added to the whole.
  double total = 0;
  for (int64_t first = 0; first < size; first += 256) {
    Reals sums = {};
    for (int64_t at = first; at < std::min(size, first + 256); at += 8) {
      sums += Exp(Load(logits + at) - shift);
    }
    total += Total(sums);
  }
  return shift + std::log(total);
}

// The `count` best scores below id `end`, other than id `banned`: best first, and the lower id of a
// tie first. Places that nothing fills have -infinity.
inline void TopK(const float* scores, int64_t size, int64_t banned, int64_t end, int64_t count,
                 float* values, int32_t* ids) {
  std::fill_n(values, count, -INFINITY);
  std::fill_n(ids, count, 0);
  float bar = -INFINITY;
  for (int64_t first = 0; first < size; first += 16) {
    int over = Over(Load(scores + first), bar) | Over(Load(scores + first + 8), bar) << 8;
    for (; over; over &= over - 1) {
      int64_t id = first + __builtin_ctz(over), place = count - 1;
      if (id == banned || id >= end || scores[id] <= bar) continue;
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
