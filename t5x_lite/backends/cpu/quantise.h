// Rounds a row of activations to int8, in the rotated basis of `network/quantisation.py`.
#pragma once

#include <numeric>

#include "vectors.h"

constexpr int64_t kMaxRotationBlock = 128;

// Multiplies each block by a Hadamard matrix, with sums and differences alone.
inline void Rotate(const float* x, int64_t depth, Reals* rotated) {
  const Reals ones{1, -1, 1, -1, 1, -1, 1, -1}, twos{1, 1, -1, -1, 1, 1, -1, -1};
  const Reals fours{1, 1, 1, 1, -1, -1, -1, -1};
  for (int64_t at = 0; at < depth / 8; ++at) {
    Reals v = Load(x + 8 * at);
    v = v * ones + _mm256_permute_ps(v, 0xb1);
    v = v * twos + _mm256_permute_ps(v, 0x4e);
    rotated[at] = v * fours + _mm256_permute2f128_ps(v, v, 1);
  }
  for (int64_t gap = 1, block = std::gcd(depth, kMaxRotationBlock) / 8; gap < block; gap *= 2) {
    for (int64_t pair = 0; pair < depth / 16; ++pair) {
      Reals* low = rotated + pair + (pair & -gap);
      Reals a = low[0], b = low[gap];
      low[0] = a + b;
      low[gap] = a - b;
    }
  }
}

struct Rounding {
  float scale;
  int32_t excess;  // What adding 128 to every weight adds to each of the row's products.
};

// The scale keeps two sums inside 16 bits, with room left for rounding:
// - Two neighbours' products. A weight is at most 255, so their sizes add up to at most 128.
// - A run: of 32 features, the first two of every four, or the last two. Its weights have a norm of
//   at most 192 (`network/quantisation.py`), so by Cauchy-Schwarz its inputs may have 170.
inline Rounding Quantise(const float* x, int64_t depth, int8_t* rounded) {
  thread_local Scratch scratch;
  Reals* rotated = scratch.Get<Reals>(depth / 8);
  Rotate(x, depth, rotated);
  Reals pairs = {}, runs = {}, finite = {};
  for (int64_t first = 0; first < depth / 8; first += 4) {
    Reals squares = {};
    UNROLLED for (int at = 0; at < 4; ++at) {
      Reals sizes = Abs(rotated[first + at]);
      pairs = Max(pairs, sizes + _mm256_permute_ps(sizes, 0xb1));
      squares += sizes * sizes;
    }
    squares += _mm256_permute_ps(squares, 0xb1);
    runs = Max(runs, squares + _mm256_permute2f128_ps(squares, squares, 1));
    finite += 0 * squares;  // Carries a NaN, which `Max` may drop, into the scale.
  }
  float scale = std::max({Largest(pairs) / 127, std::sqrt(Largest(runs)) / 168, 1e-20f});
  scale += Total(finite);
  float inverse = 1 / scale;
  Words sums = {};
  for (int64_t at = 0; at < depth / 8; ++at) {
    __m256i words = _mm256_cvtps_epi32(rotated[at] * inverse);
    sums += Words(words);
    __m128i halves =
        _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(rounded + 8 * at), _mm_packs_epi16(halves, halves));
  }
  return {scale, 128 * Total(sums)};
}
