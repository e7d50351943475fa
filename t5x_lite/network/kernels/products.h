// y = x * transpose(w) for row-major matrices, read where they lie: nothing is repacked.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#define UNROLLED _Pragma("GCC unroll 16")

using Bfloat16 = uint16_t;
using Words = int32_t __attribute__((vector_size(32)));

// A tile has this many rows of w.
constexpr int kTile = 4;

inline __m256 Load(const float* from) { return _mm256_loadu_ps(from); }

inline __m256 Load(const Bfloat16* from) {
  __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

inline __m256i Load(const int8_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

// The sum of each of four vectors.
inline __m128 Totals(const __m256 (&v)[kTile]) {
  __m256 low = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
  __m256 high = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
  __m256 both = _mm256_shuffle_ps(low, high, 0x44) + _mm256_shuffle_ps(low, high, 0xee);
  return _mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1);
}

inline __m128 Totals(const Words (&v)[kTile]) {
  __m256i both = _mm256_hadd_epi32(_mm256_hadd_epi32(__m256i(v[0]), __m256i(v[1])),
                                   _mm256_hadd_epi32(__m256i(v[2]), __m256i(v[3])));
  __m128i totals = _mm_add_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
  return _mm_cvtepi32_ps(totals);
}

// Asks for coming weights a little at a time, so that memory and arithmetic overlap.
struct Prefetcher {
  const char* next;
  int64_t stride;

  void Advance() {
    _mm_prefetch(next, _MM_HINT_T0);
    next += stride;
  }
};

template <int kRows, typename Weight>
inline void Tile(const float* x, int64_t x_stride, const Weight* w, int64_t depth, float* y,
                 int64_t y_stride, Prefetcher& coming) {
  __m256 sums[kRows][kTile] = {};
  Prefetcher ahead = coming;
  for (int64_t k = 0; k < depth; k += 8) {
    ahead.Advance();
    if (kRows < 3) ahead.Advance();
    __m256 inputs[kRows];
    UNROLLED for (int r = 0; r < kRows; ++r) inputs[r] = Load(x + r * x_stride + k);
    UNROLLED for (int c = 0; c < kTile; ++c) {
      __m256 weights = Load(w + c * depth + k);
      asm("" : "+x"(weights));  // Keeps the compiler from loading it again for each row.
      UNROLLED for (int r = 0; r < kRows; ++r) {
        sums[r][c] = _mm256_fmadd_ps(inputs[r], weights, sums[r][c]);
      }
    }
  }
  coming = ahead;
  UNROLLED for (int r = 0; r < kRows; ++r) _mm_storeu_ps(y + r * y_stride, Totals(sums[r]));
}

// AVX2 multiplies unsigned bytes by signed ones, so the input's sign moves over to the weight, and
// the 16-bit sum of two products cannot saturate. Flipping a weight's bits is cheaper than negating
// it, and gives one less: the caller adds back the row's `Rounded::shortfall`.
template <int kRows>
inline void Tile(const int8_t* x, int64_t x_stride, const int8_t* w, int64_t depth, float* y,
                 int64_t y_stride, Prefetcher& coming) {
  Words sums[kRows][kTile] = {};
  const __m256i ones = _mm256_set1_epi16(1);
  Prefetcher ahead = coming;
  for (int64_t k = 0; k < depth; k += 32) {
    ahead.Advance();
    if (kRows < 3) ahead.Advance();
    __m256i negative[kRows], sizes[kRows];
    UNROLLED for (int r = 0; r < kRows; ++r) {
      __m256i input = Load(x + r * x_stride + k);
      negative[r] = _mm256_cmpgt_epi8(_mm256_setzero_si256(), input);
      sizes[r] = _mm256_abs_epi8(input);
    }
    UNROLLED for (int c = 0; c < kTile; ++c) {
      __m256i weights = Load(w + c * depth + k);
      UNROLLED for (int r = 0; r < kRows; ++r) {
        __m256i pairs = _mm256_maddubs_epi16(sizes[r], weights ^ negative[r]);
        sums[r][c] += Words(_mm256_madd_epi16(pairs, ones));
      }
    }
  }
  coming = ahead;
  UNROLLED for (int r = 0; r < kRows; ++r) _mm_storeu_ps(y + r * y_stride, Totals(sums[r]));
}

// `columns` is a multiple of kTile, and `depth` of 32 bytes of input. Each output is summed in
// the same order whatever the number of rows.
template <typename Input, typename Weight>
void Multiply(const Input* x, int64_t rows, int64_t x_stride, const Weight* w, int64_t columns,
              int64_t depth, float* y, int64_t y_stride) {
  constexpr int kRows = std::is_same_v<Input, float> ? 3 : 2;  // What 16 registers hold.
  constexpr int64_t kLookAhead = 4096;
  auto height = [](int64_t left) { return left == 4 ? 2 : std::min<int64_t>(left, kRows); };
  int64_t advances = 0;
  for (int64_t left = rows; left > 0; left -= height(left)) advances += height(left) < 3 ? 2 : 1;
  int64_t stride = (kTile * 32 * sizeof(Weight) / sizeof(Input) + advances - 1) / advances;
  int64_t distance = std::max<int64_t>(kLookAhead, kTile * depth * sizeof(Weight));
  for (int64_t column = 0; column < columns; column += kTile, w += kTile * depth) {
    Prefetcher coming{reinterpret_cast<const char*>(w) + distance, stride};
    for (int64_t row = 0; row < rows;) {
      auto tile = [&](auto count) {
        Tile<count>(x + row * x_stride, x_stride, w, depth, y + row * y_stride + column, y_stride,
                    coming);
        row += count;
      };
      if (height(rows - row) == 1) {
        tile(std::integral_constant<int, 1>());
      } else if (height(rows - row) == 2) {
        tile(std::integral_constant<int, 2>());
      } else {
        tile(std::integral_constant<int, kRows>());
      }
    }
  }
}

inline float Largest(__m256 v) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  return std::max(std::max(half[0], half[1]), std::max(half[2], half[3]));
}

struct Rounded {
  float scale;
  float shortfall;  // The sum of the sizes of the row's negative numbers.
};

// Rounds a row to the range of -127 to 127.
inline Rounded Quantise(const float* x, int64_t depth, int8_t* rounded) {
  __m256 sizes = _mm256_setzero_ps();
  for (int64_t k = 0; k < depth; k += 8) {
    sizes = _mm256_max_ps(sizes, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), Load(x + k)));
  }
  float scale = std::max(Largest(sizes), 1e-20f) / 127;
  Words negatives[kTile] = {};
  for (int64_t k = 0; k < depth; k += 8) {
    __m256i words = _mm256_cvtps_epi32(Load(x + k) / scale);
    negatives[0] += Words(_mm256_min_epi32(words, _mm256_setzero_si256()));
    __m128i halves =
        _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(rounded + k), _mm_packs_epi16(halves, halves));
  }
  return {scale, -Totals(negatives)[0]};
}
