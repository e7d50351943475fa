// Operations on vectors, written once for every width.
#pragma once

#include <utility>

#include "simd.h"

constexpr float kInfinity = __builtin_inff();

constexpr int64_t Parts(int64_t size, int64_t part) { return (size + part - 1) / part; }
constexpr int64_t RoundUp(int64_t size, int64_t part) { return Parts(size, part) * part; }

INLINE Reals Splat(float value) { return value - Reals{}; }
INLINE Reals Abs(Reals v) { return Reals(Words(v) & INT32_MAX); }

template <typename Vector = Reals>
INLINE Vector Load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <typename Vector>
INLINE void Store(void* to, Vector v) {
  std::memcpy(to, &v, sizeof v);
}

// For the end of an array, where only `count` items are left. The other lanes come from `v`.
template <typename Vector = Reals, typename T>
INLINE Vector LoadSome(const T* from, int64_t count, Vector v = Vector{}) {
  if (__builtin_expect(count >= int64_t(sizeof v / sizeof(T)), true)) return Load<Vector>(from);
  Vector some = v;
  if (count > 0) std::memcpy(&some, from, count * sizeof(T));
  return some;
}

template <typename Vector, typename T>
INLINE void StoreSome(T* to, int64_t count, Vector v) {
  if (__builtin_expect(count >= kLanes, true)) return Store(to, v);
  Vector some = v;
  std::memcpy(to, &some, count * sizeof(T));
}

INLINE Reals FromBfloat16(Halves v) { return Reals(Unsigned(Widen(v)) << 16); }

// Rounds to the nearest, and a tie to the even one.
INLINE Halves ToBfloat16(Reals v) {
  Unsigned bits = Unsigned(v);
  return Narrow(Words((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}

// Adding this to a float under 2^22 leaves its nearest whole number in the low bits.
constexpr float kRounder = 0x1.8p23f;
INLINE Words Round(Reals v) { return Words(Unsigned(v + kRounder) - Unsigned(Splat(kRounder))); }

using EachLane = std::make_integer_sequence<int, kLanes>;

// Lane i is lane i ^ kFlip of `a`, or lane i ^ kOtherFlip of `b` where i has the bit kOther.
template <int kFlip, int kOther = 0, int kOtherFlip = 0, int... kLane>
INLINE Reals Shuffle(Reals a, Reals b, std::integer_sequence<int, kLane...>) {
#define LANES (kLane & kOther ? kLanes + (kLane ^ kOtherFlip) : kLane ^ kFlip)...
#ifdef __clang__
  return __builtin_shufflevector(a, b, LANES);
#else
  return __builtin_shuffle(a, b, Words{LANES});
#endif
#undef LANES
}

// Swaps the lanes that are kGap apart.
template <int kGap>
INLINE Reals Swap(Reals v) {
  return Shuffle<kGap>(v, v, EachLane());
}

template <int kGap = kLanes / 2>
INLINE float Total(Reals v) {
  if constexpr (kGap == 0) return v[0];
  else return Total<kGap / 2>(v + Swap<kGap>(v));
}

template <int kGap = kLanes / 2>
INLINE float Largest(Reals v) {
  if constexpr (kGap == 0) return v[0];
  else return Largest<kGap / 2>(Max(v, Swap<kGap>(v)));
}

INLINE int64_t Total(Words v) {
  int64_t total = 0;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) total += v[lane];
  return total;
}

template <int kGap = kLanes / 2>
INLINE void Transpose(Reals (&v)[kLanes]) {
  UNROLLED for (int at = 0; at < kLanes; ++at) {
    if (at & kGap) continue;
    Reals a = v[at], b = v[at + kGap];
    v[at] = Shuffle<0, kGap, kGap>(a, b, EachLane());
    v[at + kGap] = Shuffle<kGap, kGap, 0>(a, b, EachLane());
  }
  if constexpr (kGap > 1) Transpose<kGap / 2>(v);
}

// Multiplies a vector by a Hadamard matrix, with sums and differences alone.
template <int kGap = kLanes / 2>
INLINE Reals Hadamard(Reals v) {
  Reals signs = Shuffle<0, kGap>(Splat(1), Splat(-1), EachLane());
  v = Fma(v, signs, Swap<kGap>(v));
  if constexpr (kGap == 1) return v;
  else return Hadamard<kGap / 2>(v);
}

// The same across vectors, lane by lane.
template <int kGap, int kCount>
INLINE void Hadamard(Reals (&v)[kCount]) {
  UNROLLED for (int at = 0; at < kCount; ++at) {
    if (at & kGap) continue;
    Reals a = v[at], b = v[at + kGap];
    v[at] = a + b, v[at + kGap] = a - b;
  }
  if constexpr (kGap > 1) Hadamard<kGap / 2>(v);
}

// The coefficients start with the highest power's.
template <typename... Rest>
INLINE Reals Polynomial(Reals x, float first, Rest... rest) {
  Reals sum = Splat(first);
  ((sum = Fma(sum, x, Splat(rest))), ...);
  return sum;
}

// For x <= 80: 2^n times a Taylor series of what remains. Below -80 it is exactly zero.
INLINE Reals Exp(Reals x) {
  Reals rounded = Fma(x, Splat(1.44269504f), Splat(kRounder)), n = rounded - kRounder;
  Reals rest = Fma(n, Splat(2.12194440e-4f), Fma(n, Splat(-0.693359375f), x));
  Reals series = Polynomial(rest, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f);
  Reals power = Reals((Unsigned(rounded) + 127) << 23);
  return x < -80 ? Reals{} : series * power;
}
