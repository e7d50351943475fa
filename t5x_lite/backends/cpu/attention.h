// softmax(queries * transpose(keys) + bias) * values, for up to 16 queries of one head.
#pragma once

#include "tiles.h"

// A bias below this hides its entry.
constexpr float kHidden = -1e9f;

// `entries` is a multiple of 8, and `dim` of 32. A query that sees nothing gives zeros.
template <typename Entry>
struct Attention {
  const float* queries;
  const Entry* keys;
  const Entry* values;
  const float* bias;
  float* out;
  int64_t rows, entries, dim;
  int64_t stride;       // From one query, or output, to the next.
  int64_t bias_stride;  // Zero if the queries share their bias.

  void Run() const {
    thread_local Scratch scratch;
    int32_t* visible = scratch.Get<int32_t>(entries + 16);
    int64_t count = ListVisible(visible);
    if (count == 0) {
      for (int64_t row = 0; row < rows; ++row) std::fill_n(out + row * stride, dim, 0);
      return;
    }
    std::fill_n(visible + count, 16, visible[count - 1]);  // Whole tiles may read these.
    rows < 8 ? AttendFew(visible, count) : AttendMany(visible, count);
  }

 private:
  static constexpr int64_t kLine = 64 / sizeof(Entry);

  // What no query sees is never read: padding, a prefill's future, and most of what beams wrote.
  int64_t ListVisible(int32_t* visible) const {
    int64_t count = 0, distinct_rows = bias_stride ? rows : 1;
    for (int64_t first = 0; first < entries; first += 8) {
      Reals largest = Load(bias + first);
      for (int64_t row = 1; row < distinct_rows; ++row) {
        largest = Max(largest, Load(bias + row * bias_stride + first));
      }
      int seen = Over(largest, kHidden);
      if (!seen) continue;
      UNROLLED for (int at = 0; at < 8; ++at) {
        visible[count] = first + at;
        count += seen >> at & 1;
      }
    }
    return count;
  }

  void Fetch(const Entry* table, const int32_t* listed, int64_t count) const {
    for (int64_t e = 0; e < count; ++e) {
      const Entry* entry = table + listed[e] * dim;
      for (int64_t at = 0; at < dim; at += kLine) _mm_prefetch(entry + at, _MM_HINT_T1);
    }
  }

  void AttendFew(const int32_t* visible, int64_t count) const {
    int64_t width = Parts(count, 8) * 8;
    thread_local Scratch scratch;
    float* weights = scratch.Get<float>(rows * width);
    NoPrefetcher none;
    Fetch(keys, visible, 12);
    for (int64_t e = 0; e < count; e += 4) {
      Fetch(keys, visible + e + 12, 4);
      Fetch(values, visible + e, 4);
      const Entry* four[4];
      UNROLLED for (int c = 0; c < 4; ++c) four[c] = keys + visible[e + c] * dim;
      InPairs(rows, [&](int64_t top, auto height) {
        DotTile<height>(queries + top * stride, stride, four, dim, none, [&](int r, Reals logits) {
          _mm_storeu_ps(weights + (top + r) * width + e, _mm256_castps256_ps128(logits));
        });
      });
    }
    float totals[8];
    for (int64_t row = 0; row < rows; ++row) {
      float* logits = weights + row * width;
      for (int64_t e = 0; e < count; ++e) logits[e] += bias[row * bias_stride + visible[e]];
      std::fill(logits + count, logits + width, -INFINITY);
      totals[row] = Exponentiate(logits, width);
    }
    // This thread's next task is likely the next head. Each pass asks for a line of its keys.
    int64_t line = 0;
    InPairs(rows, [&](int64_t top, auto height) {
      for (int64_t at = 0; at < dim; at += 32, line = (line + kLine) % dim) {
        Mix<height>(weights + top * width, width, totals + top, visible, count, values + at,
                    keys + entries * dim + line, out + top * stride + at);
      }
    });
  }

  // Turns logits into weights in place, and returns their sum: infinite if all are hidden.
  static float Exponentiate(float* logits, int64_t width) {
    Reals largest = Splat(-INFINITY), sums = {};
    for (int64_t at = 0; at < width; at += 8) largest = Max(largest, Load(logits + at));
    float shift = Largest(largest);
    for (int64_t at = 0; at < width; at += 8) {
      Reals weights = Exp(Load(logits + at) - shift);
      Store(logits + at, weights);
      sums += weights;
    }
    return shift < kHidden ? INFINITY : Total(sums);
  }

  // Mixes 32 features of the values.
  template <int kRows>
  void Mix(const float* weights, int64_t width, const float* totals, const int32_t* visible,
           int64_t count, const Entry* features, const Entry* coming, float* to) const {
    Reals sums[kRows][4] = {};
    for (int64_t e = 0; e < count; ++e) {
      _mm_prefetch(coming + visible[e] * dim, _MM_HINT_T1);
      UNROLLED for (int v = 0; v < 4; ++v) {
        Reals eight = InRegister(Load(features + visible[e] * dim + 8 * v));
        UNROLLED for (int r = 0; r < kRows; ++r) sums[r][v] += eight * weights[r * width + e];
      }
    }
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < 4; ++v) Store(to + r * stride + 8 * v, sums[r][v] / totals[r]);
    }
  }

  // Each query has a lane, so both products are panel tiles and the softmax needs no shuffles.
  void AttendMany(const int32_t* visible, int64_t count) const {
    int64_t reach = Parts(visible[count - 1] + 1, 8) * 8;
    thread_local Scratch scratch;
    Reals* packed = scratch.Get<Reals>(2 * (dim + reach + count + 16));
    Reals *biases = packed + 2 * dim, *weights = biases + 2 * reach;
    Pack([&](int64_t row) { return queries + row * stride; }, rows, dim, packed);
    Pack([&](int64_t row) { return bias + row * bias_stride; }, rows, reach, biases);
    thread_local Scratch widened;
    const float* table = AsFloats(keys, visible, count, widened);
    NoPrefetcher none;
    for (int64_t e = 0; e < count; e += 16) {
      Fetch(keys, visible + e + 16, std::min<int64_t>(16, count - e));
      Fetch(values, visible + e, 16);
      auto from = [&](int first) {
        return [table, dim = dim, listed = visible + e + first](int c, int64_t k) {
          return Splat(table[listed[c] * dim + k]);
        };
      };
      PanelTimes16(packed, rows, dim, from, none, weights + 2 * e);
    }
    float inverses[kPanelRows];
    for (int v = 0; v < Parts(rows, 8); ++v) {
      Store(inverses + 8 * v, ExponentiateLanes(weights + v, biases + v, visible, count));
    }
    table = AsFloats(values, visible, count, widened);
    int64_t steps = Parts(count, kPanelSteps) * kPanelSteps;
    std::fill(weights + 2 * count, weights + 2 * steps, Reals{});
    for (int64_t at = 0; at < dim; at += 16) {
      auto from = [&](int first) {
        return [features = table + at + first, dim = dim, visible](int c, int64_t e) {
          return Splat((features + visible[e] * dim)[c]);
        };
      };
      Reals sums[2 * 16];
      PanelTimes16(weights, rows, steps, from, none, sums);
      Unpack16(sums, rows, [&](int64_t row, int column, Reals eight) {
        Store(out + row * stride + at + column, eight * inverses[row]);
      });
    }
  }

  const float* AsFloats(const Entry* table, const int32_t* visible, int64_t count,
                        Scratch& scratch) const {
    if constexpr (std::is_same_v<Entry, float>) return table;
    float* floats = scratch.Get<float>(entries * dim);
    for (int64_t e = 0; e < count; ++e) {
      if (e + 8 < count) Fetch(table, visible + e + 8, 1);
      for (int64_t at = visible[e] * dim, end = at + dim; at < end; at += 32) {
        UNROLLED for (int v = 0; v < 32; v += 8) Store(floats + at + v, Load(table + at + v));
      }
    }
    return floats;
  }

  // As `Exponentiate`, for eight queries at once. Returns one over each sum.
  static Reals ExponentiateLanes(Reals* logits, const Reals* biases, const int32_t* visible,
                                 int64_t count) {
    Reals largest = Splat(-INFINITY), sums = {};
    for (int64_t e = 0; e < count; ++e) largest = Max(largest, logits[2 * e] += biases[2 * visible[e]]);
    for (int64_t e = 0; e < count; ++e) sums += logits[2 * e] = Exp(logits[2 * e] - largest);
    return _mm256_andnot_ps(_mm256_cmp_ps(largest, Splat(kHidden), _CMP_LT_OQ), 1 / sums);
  }
};
