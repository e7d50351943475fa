// softmax(queries * transpose(keys) + bias) * values, for a few queries of one head.
#pragma once

#include <vector>

#include "products.h"

// A bias below this hides its entry.
constexpr float kHidden = -1e9f;

// For x <= 0: 2^n times a Taylor series of what remains, which is within ln(2) / 2 of zero.
inline __m256 Exp(__m256 x) {
  const __m256 floor = _mm256_set1_ps(-80.0f);
  __m256 negligible = _mm256_cmp_ps(x, floor, _CMP_LT_OQ);
  x = _mm256_max_ps(floor, x);
  __m256 n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  __m256 rest = x - n * 0.693359375f + n * 2.12194440e-4f;
  __m256 series = _mm256_set1_ps(1.0f / 5040);
  UNROLLED for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
  return _mm256_andnot_ps(negligible, series * _mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23)));
}

// Turns logits into weights in place, and returns their sum. For a query that sees nothing it is
// infinite, which makes the output zero.
inline float Exponentiate(float* logits, const float* bias, int64_t count) {
  __m256 largest = _mm256_set1_ps(-INFINITY);
  for (int64_t at = 0; at < count; at += 8) {
    __m256 biased = Load(logits + at) + Load(bias + at);
    _mm256_storeu_ps(logits + at, biased);
    largest = _mm256_max_ps(largest, biased);
  }
  float shift = Largest(largest);
  __m256 sums[kTile] = {};
  for (int64_t at = 0; at < count; at += 8) {
    __m256 weights = Exp(Load(logits + at) - shift);
    _mm256_storeu_ps(logits + at, weights);
    sums[0] += weights;
  }
  return shift < kHidden ? INFINITY : Totals(sums)[0];
}

// Mixes kVectors * 8 features of the values, for kRows queries.
template <int kRows, int kVectors>
inline void Mix(const float* weights, const float* totals, int64_t count, const float* values,
                int64_t dim, float* out, int64_t out_stride) {
  __m256 sums[kRows][kVectors] = {};
  for (int64_t entry = 0; entry < count; ++entry) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      __m256 features = Load(values + entry * dim + 8 * v);
      UNROLLED for (int r = 0; r < kRows; ++r) sums[r][v] += features * weights[r * count + entry];
    }
  }
  UNROLLED for (int r = 0; r < kRows; ++r) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      _mm256_storeu_ps(out + r * out_stride + 8 * v, sums[r][v] / totals[r]);
    }
  }
}

inline void Fetch(const float* start, int64_t count) {
  for (int64_t at = 0; at < count; at += 16) _mm_prefetch(start + at, _MM_HINT_T1);
}

struct Head {
  static constexpr int64_t kMaxQueries = 24;

  const float* keys;
  const float* values;
  int64_t entries;  // A multiple of 8.
  int64_t dim;      // A multiple of 32.

  void Attend(const float* queries, int64_t rows, int64_t stride, const float* bias,
              int64_t bias_stride, float* out) const {
    int64_t count = VisibleEntries(bias, bias_stride ? rows : 1, bias_stride);
    thread_local std::vector<float> scratch;
    if (static_cast<int64_t>(scratch.size()) < rows * count) scratch.resize(rows * count);
    float* weights = scratch.data();
    float totals[kMaxQueries];
    Fetch(keys, std::min<int64_t>(count, 16) * dim);
    for (int64_t entry = 0; entry < count; entry += 8) {
      Fetch(values + entry * dim, 8 * dim);
      Multiply(queries, rows, stride, keys + entry * dim, 8, dim, weights + entry, count);
    }
    for (int64_t row = 0; row < rows; ++row) {
      totals[row] = Exponentiate(weights + row * count, bias + row * bias_stride, count);
    }
    for (int64_t row = 0; row < rows; row += 2) {
      for (int64_t at = 0; at < dim; at += 32) {
        auto mix = row + 1 < rows ? Mix<2, 4> : Mix<1, 4>;
        mix(weights + row * count, totals + row, count, values + at, dim, out + row * stride + at,
            stride);
      }
    }
  }

  // Padding, the unused end of a bucket and a prefill's future all come last, and are skipped.
  int64_t VisibleEntries(const float* bias, int64_t rows, int64_t bias_stride) const {
    for (int64_t count = entries; count > 8; count -= 8) {
      for (int64_t row = 0; row < rows; ++row) {
        __m256 last = Load(bias + row * bias_stride + count - 8);
        if (_mm256_movemask_ps(_mm256_cmp_ps(last, _mm256_set1_ps(kHidden), _CMP_GT_OQ))) {
          return count;
        }
      }
    }
    return 8;
  }
};
