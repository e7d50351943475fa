// What a search needs to know of one row of logits.
#pragma once

#include "vectors.h"

inline float LogSumExp(const float* logits, int64_t size) {
  auto read = [&](int64_t at) { return LoadSome(logits + at, size - at, Splat(-kInfinity)); };
  Reals largest = Splat(-kInfinity);
  for (int64_t at = 0; at < size; at += kLanes) largest = Max(largest, read(at));
  float shift = Largest(largest);
  // Thousands of tiny terms would be rounded away if each were added to the whole.
  double total = 0;
  for (int64_t first = 0; first < size; first += 32 * kLanes) {
    Reals sums = {};
    for (int64_t at = first; at < std::min(size, first + 32 * kLanes); at += kLanes) {
      sums += Exp(read(at) - shift);
    }
    total += Total(sums);
  }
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
