// Small operations on AVX2 vectors of eight 32-bit lanes.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define UNROLLED _Pragma("GCC unroll 16")

using Reals = float __attribute__((vector_size(32)));
using Words = int32_t __attribute__((vector_size(32)));
using Halves = uint16_t __attribute__((vector_size(32)));
using Bfloat16 = uint16_t;

inline int64_t Parts(int64_t size, int64_t part) { return (size + part - 1) / part; }

inline Reals Splat(float value) { return _mm256_set1_ps(value); }
inline Reals Max(Reals a, Reals b) { return _mm256_max_ps(a, b); }
inline Reals Abs(Reals v) { return _mm256_andnot_ps(Splat(-0.0f), v); }

// A bit for each lane that is over the bound.
inline int Over(Reals v, float bound) {
  return _mm256_movemask_ps(_mm256_cmp_ps(v, Splat(bound), _CMP_GT_OQ));
}

inline Reals Load(const float* from) { return _mm256_loadu_ps(from); }

inline Reals Load(const Bfloat16* from) {
  __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return Reals(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

inline Words Load(const int8_t* from) {
  return Words(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline void Store(float* to, Reals v) { _mm256_storeu_ps(to, v); }
inline void Store(int8_t* to, Words v) { std::memcpy(to, &v, sizeof v); }

inline float Largest(Reals v) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  return std::max(std::max(half[0], half[1]), std::max(half[2], half[3]));
}

template <typename Vector>
auto Total(Vector v) {
  return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7]));
}

// The sum of each of four vectors.
template <typename Vector>
inline auto Totals(const Vector (&v)[4]) {
  auto pairs = [](Vector a, Vector b) {
    return Vector(_mm256_unpacklo_ps(Reals(a), Reals(b))) +
           Vector(_mm256_unpackhi_ps(Reals(a), Reals(b)));
  };
  Reals low = Reals(pairs(v[0], v[1])), high = Reals(pairs(v[2], v[3]));
  Vector both =
      Vector(_mm256_shuffle_ps(low, high, 0x44)) + Vector(_mm256_shuffle_ps(low, high, 0xee));
  return both + Vector(_mm256_permute2f128_ps(Reals(both), Reals(both), 1));
}

inline void Transpose(Reals (&v)[8]) {
  Reals pairs[8], fours[8];
  UNROLLED for (int at = 0; at < 8; at += 2) {
    pairs[at] = _mm256_unpacklo_ps(v[at], v[at + 1]);
    pairs[at + 1] = _mm256_unpackhi_ps(v[at], v[at + 1]);
  }
  UNROLLED for (int at = 0; at < 8; at += 2) {
    int from = at / 4 * 4 + at / 2 % 2;
    fours[at] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    fours[at + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  UNROLLED for (int at = 0; at < 4; ++at) {
    v[at] = _mm256_permute2f128_ps(fours[at], fours[at + 4], 0x20);
    v[at + 4] = _mm256_permute2f128_ps(fours[at], fours[at + 4], 0x31);
  }
}

// For x <= 0: 2^n times a Taylor series of what remains, which is within ln(2) / 2 of zero.
inline Reals Exp(Reals x) {
  const Reals floor = Splat(-80.0f);
  Reals negligible = _mm256_cmp_ps(x, floor, _CMP_LT_OQ);
  x = Max(floor, x);
  Reals n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  Reals rest = x - n * 0.693359375f + n * 2.12194440e-4f;
  Reals series = Splat(1.0f / 5040);
  UNROLLED for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  Words exponent = Words(_mm256_cvtps_epi32(n)) + 127;
  return _mm256_andnot_ps(negligible, series * Reals(exponent << 23));
}

// Working memory that starts on a cache line, and only ever grows.
class Scratch {
 public:
  template <typename T>
  T* Get(int64_t count) {
    size_t needed = Parts(count * sizeof(T), sizeof(Line));
    if (lines_.size() < needed) lines_.resize(needed);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};
