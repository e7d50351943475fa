// What a search needs to know of one row of logits: its log-normaliser and its best ids.
//
// A row is summarised a block at a time, and no block depends on another. So the numbers are the
// same whether the row lies in memory, or comes out of a product in pieces (`shortlists.h`).
#pragma once

#include "memory.h"

constexpr int64_t kLogitsBlock = 256;  // `__init__.py` has the same number.

// Finds the maximum of up to kLogitsBlock logits, and the sum of exp(logit - maximum).
INLINE void SummariseBlock(const float* logits, int64_t size, float& maximum, float& sum) {
  alignas(kCacheLine) float padded[kLogitsBlock];
  if (size < kLogitsBlock) {
    std::fill(std::copy_n(logits, size, padded), padded + kLogitsBlock, -kInfinity);
    logits = padded;
  }
  Reals largest[4], sums = {};
  UNROLLED for (Reals& each : largest) each = Splat(-kInfinity);
  for (int64_t at = 0; at < kLogitsBlock; at += 4 * kLanes) {
    UNROLLED for (int v = 0; v < 4; ++v) largest[v] =
        Max(Load(logits + at + v * kLanes), largest[v]);
  }
  maximum = Largest(Max(Max(largest[0], largest[1]), Max(largest[2], largest[3])));
  const Reals shift = Splat(std::max(maximum, -__FLT_MAX__));
  for (int64_t at = 0; at < kLogitsBlock; at += kLanes) {
    sums += Exp2((Load(logits + at) - shift) * kLog2E);
  }
  sum = Total(sums);
}

// Returns log(sum(exp(logits))) from the blocks' summaries.
inline float LogNormaliser(const float* maxima, const float* sums, int64_t blocks) {
  Reals largest = Splat(-__FLT_MAX__);
  for (int64_t at = 0; at < blocks; at += kLanes) {
    largest = Max(LoadSome(maxima + at, blocks - at, largest), largest);
  }
  const float shift = Largest(largest);
  double total = 0;
  for (int64_t at = 0; at < blocks; at += kLanes) {
    Reals shares = Exp2((LoadSome(maxima + at, blocks - at, Splat(shift)) - shift) * kLog2E);
    total += Total(shares * LoadSome(sums + at, blocks - at));
  }
  return shift + __builtin_log(total);
}

// Returns a whole row's log-normaliser, and writes each block's maximum.
inline float Summarise(const float* logits, int64_t size, float* maxima) {
  thread_local Scratch scratch;
  int64_t blocks = Parts(size, kLogitsBlock);
  float* sums = scratch.Get<float>(blocks);
  for (int64_t block = 0; block < blocks; ++block, logits += kLogitsBlock) {
    Prefetch(logits + 4 * kLogitsBlock, kLogitsBlock);
    SummariseBlock(logits, size - block * kLogitsBlock, maxima[block], sums[block]);
  }
  return LogNormaliser(maxima, sums, blocks);
}

// The `count` best scores so far, of the ids below `end` that are not banned: best first, and the
// earlier of a tie first. Places that nothing fills have -infinity.
struct Best {
  const int32_t* banned;
  int64_t bans, end, count;
  float* values;
  int32_t* ids;

  float least() const { return values[count - 1]; }

  void Clear() const {
    std::fill_n(values, count, -kInfinity);
    std::fill_n(ids, count, 0);
  }

  // `value` is over the least.
  INLINE void Insert(float value, int32_t id) const {
    int64_t place = count - 1;
    for (; place > 0 && values[place - 1] < value; --place) {
      values[place] = values[place - 1];
      ids[place] = ids[place - 1];
    }
    values[place] = value, ids[place] = id;
  }

  // Takes in those of a block's scores that are over `floor`. Its first id is `start`.
  NOINLINE void Offer(const float* scores, int64_t start, float floor) const {
    float bar = std::max(floor, least());
    for (int64_t at = 0, size = std::min(kLogitsBlock, end - start); at < size; at += kLanes) {
      unsigned over = Over(LoadSome(scores + at, size - at, Splat(-kInfinity)), bar);
      for (; over; over &= over - 1) {
        int64_t index = at + __builtin_ctz(over);
        if (scores[index] <= bar || IsBanned(start + index)) continue;
        Insert(scores[index], start + index);
        bar = std::max(floor, least());
      }
    }
  }

 private:
  INLINE bool IsBanned(int32_t id) const {
    Words found = {};
    for (int64_t at = 0; at < bans; at += kLanes) {
      found |= LoadSome(banned + at, bans - at, -1 - Words{}) == id;
    }
    return Total(Unsigned(found));
  }
};

// Fills `best` from a row that lies in memory, and reads only its best few blocks.
struct TopK {
  const float *scores, *maxima;
  Best best;

  // The best `count` blocks have that many scores at or over the least of their maxima. If too many
  // of those are banned, it tries again with more blocks.
  void Run() const {
    float floor = kInfinity;
    for (int64_t more = best.count + 1;; more *= 2) {
      for (int64_t step = 0; step < more && floor > -kInfinity; ++step) floor = MaximumBelow(floor);
      FindOver(floor);
      if (best.least() > -kInfinity || floor == -kInfinity) return;
    }
  }

 private:
  INLINE float MaximumBelow(float bound) const {
    Reals largest = Splat(-kInfinity);
    for (int64_t at = 0, blocks = Parts(best.end, kLogitsBlock); at < blocks; at += kLanes) {
      Reals some = LoadSome(maxima + at, blocks - at, largest);
      largest = Max(some < bound ? some : Splat(-kInfinity), largest);
    }
    return Largest(largest);
  }

  INLINE void FindOver(float floor) const {
    best.Clear();
    for (int64_t start = 0; start < best.end; start += kLogitsBlock) {
      if (maxima[start / kLogitsBlock] > floor) Prefetch(scores + start, kLogitsBlock);
    }
    for (int64_t start = 0; start < best.end; start += kLogitsBlock) {
      if (maxima[start / kLogitsBlock] > std::max(floor, best.least())) {
        best.Offer(scores + start, start, floor);
      }
    }
  }
};
