// Picks inside the logits' product. Each block of logits is read while it is in the core's cache,
// and is then dropped, so no row of logits is ever written to memory.
#pragma once

#include <numeric>

#include "products.h"
#include "selection.h"

// Each row's bans, and where its best scores go.
struct Picks {
  const int32_t *banned, *ends;
  int64_t bans, size, count;
  float* values;
  int32_t* ids;

  Best Of(int64_t row) const {
    return {.banned = banned + row * bans,
            .bans = bans,
            .end = std::clamp<int64_t>(ends[row], 0, size),
            .count = count,
            .values = values + row * count,
            .ids = ids + row * count};
  }
};

// Single logits that are wanted whatever their rank. One that is out of range gets zero.
struct Watched {
  const int32_t *rows, *ids;
  int64_t count;
  float* values;
};

// Rows that are not active get zeros.
template <typename Format>
class Shortlist {
 public:
  Shortlist(const Projection<Format>& product, Picks picks, Watched watched, float* normalisers)
      : product_(product), picks_(picks), watched_(watched), normalisers_(normalisers) {}

  void Run() {
    std::fill_n(normalisers_, product_.rows, 0);
    std::fill_n(picks_.values, product_.rows * picks_.count, 0);
    std::fill_n(picks_.ids, product_.rows * picks_.count, 0);
    std::fill_n(watched_.values, watched_.count, 0);
    product_.EachBlock([&](Block rows) {
      Prepare(rows);
      int64_t cycles = blocks_ / spans_ * kLogitsBlock * product_.matrix.steps() * rows.count / 16;
      pool.Run(spans_, cycles + 1, [&](int64_t span) { Scan(rows, span); });
      pool.Run(rows.count, 4 * blocks_ + 8 * spans_ * picks_.count,
               [&](int64_t r) { Finish(r, rows.listed[r]); });
    });
  }

 private:
  using Block = typename Projection<Format>::Block;
  static constexpr int64_t kRows = Projection<Format>::kBlockRows;
  static constexpr int64_t kStride = kLogitsBlock + 16;  // Spreads cache sets.

  // Makes room, and links the rows' watched logits into one list for each block of ids.
  void Prepare(Block rows) {
    thread_local Scratch reals, numbers;
    int64_t summaries = rows.count * blocks_, best = spans_ * rows.count * picks_.count;
    maxima_ = reals.Get<float>(2 * summaries + best);
    sums_ = maxima_ + summaries, span_values_ = sums_ + summaries;
    first_watched_ = numbers.Get<int32_t>(blocks_ + 2 * watched_.count + best);
    next_watched_ = first_watched_ + blocks_, watched_places_ = next_watched_ + watched_.count;
    span_ids_ = watched_places_ + watched_.count;
    std::fill_n(floors_, rows.count, -kInfinity);
    std::fill_n(first_watched_, blocks_, -1);
    const int64_t* end = rows.listed + rows.count;
    for (int32_t at = 0; at < watched_.count; ++at) {
      const int64_t *row = std::lower_bound(rows.listed, end, watched_.rows[at]),
                    id = watched_.ids[at];
      if (row == end || *row != watched_.rows[at] || id < 0 || id >= picks_.size) continue;
      watched_places_[at] = (row - rows.listed) * kStride + id % kLogitsBlock;
      next_watched_[at] = std::exchange(first_watched_[id / kLogitsBlock], at);
    }
  }

  // Each span of blocks keeps its own best scores, so that threads need no lock.
  Best BestIn(int64_t span, int64_t r, int64_t row) const {
    Best best = picks_.Of(row);
    int64_t at = (r * spans_ + span) * picks_.count;
    best.values = span_values_ + at, best.ids = span_ids_ + at;
    return best;
  }

  void Scan(Block rows, int64_t span) {
    thread_local Scratch scratch;
    float* logits = scratch.Get<float>(rows.count * kStride);
    int64_t in_order[kRows];
    std::iota(in_order, in_order + rows.count, 0);
    const Block compact{rows.inputs, in_order, rows.roundings, rows.count};
    for (int64_t r = 0; r < rows.count; ++r) BestIn(span, r, rows.listed[r]).Clear();
    for (int64_t block = blocks_ * span / spans_; block < blocks_ * (span + 1) / spans_; ++block) {
      int64_t start = block * kLogitsBlock, size = std::min(kLogitsBlock, picks_.size - start);
      for (int64_t at = 0; at < size; at += kPanelWidth) {
        product_.Multiply(compact, (start + at) / kPanelWidth, 0, {logits + at, kStride});
      }
      for (int64_t r = 0; r < rows.count; ++r) {
        float& maximum = maxima_[r * blocks_ + block];
        SummariseBlock(logits + r * kStride, size, maximum, sums_[r * blocks_ + block]);
        float floor;
        __atomic_load(floors_ + r, &floor, __ATOMIC_RELAXED);
        if (picks_.count && maximum > floor) {
          Offer(BestIn(span, r, rows.listed[r]), logits + r * kStride, start, floor, floors_ + r);
        }
      }
      for (int32_t at = first_watched_[block]; at >= 0; at = next_watched_[at]) {
        watched_.values[at] = logits[watched_places_[at]];
      }
    }
  }

  // No span need keep a score below another's least. The floor stays a little under that, since an
  // equal score may have a lower id. Whichever thread's floor is kept, the result is the same.
  static void Offer(Best best, const float* scores, int64_t start, float floor, float* shared) {
    best.Offer(scores, start, floor);
    float raised = best.least() - (__builtin_fabsf(best.least()) * 1e-6f + 1e-30f);
    if (raised > floor) __atomic_store(shared, &raised, __ATOMIC_RELAXED);
  }

  void Finish(int64_t r, int64_t row) const {
    normalisers_[row] = LogNormaliser(maxima_ + r * blocks_, sums_ + r * blocks_, blocks_);
    if (!picks_.count) return;
    const Best best = picks_.Of(row);
    best.Clear();
    for (int64_t span = 0; span < spans_; ++span) {
      const Best own = BestIn(span, r, row);
      for (int64_t at = 0; at < own.count && own.values[at] > best.least(); ++at) {
        best.Insert(own.values[at], own.ids[at]);
      }
    }
  }

  const Projection<Format>& product_;
  const Picks picks_;
  const Watched watched_;
  float* const normalisers_;
  const int64_t blocks_ = Parts(picks_.size, kLogitsBlock);
  const int64_t spans_ = std::min<int64_t>(blocks_, 16 * pool.size());
  float *maxima_, *sums_, *span_values_;
  int32_t *first_watched_, *next_watched_, *watched_places_, *span_ids_;
  alignas(kCacheLine) float floors_[kRows];
};
