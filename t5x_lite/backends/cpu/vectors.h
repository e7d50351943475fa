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

// Adding this to a float under 2^22 leaves its nearest whole number in the low bits.
constexpr float kRounder = 0x1.8p23f;
INLINE Words Round(Reals v) { return Words(Unsigned(v + kRounder) - Unsigned(Splat(kRounder))); }

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
INLINE Words LaneNumbers(std::integer_sequence<int, kLane...>) {
  return Words{kLane...};
}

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

// The sum of the lanes, modulo 2^32.
template <int kGap = kLanes / 2>
INLINE uint32_t Total(Unsigned v) {
  if constexpr (kGap == 0) return v[0];
  else return Total<kGap / 2>(v + Unsigned(Swap<kGap>(Reals(v))));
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

constexpr float kLog2E = 1.44269504f;

// `factor` times 2^x. The minimax polynomials are within 1e-7, or if `kRough` within 1e-4, which is
// far less than bfloat16 rounds away.
template <bool kRough = false>
INLINE Reals Exp2(Reals x, float factor = 1) {
  return ScaleByPowerOfTwo(x, [factor](Reals f) INLINED {
    auto times = [&](auto... terms) INLINED { return Polynomial(f, terms * factor...); };
    if (kRough) return times(0.0770671024f, 0.227644925f, 0.695116802f, 1.f);
    return times(0.00186713102f, 0.00901702829f, 0.0557999146f, 0.24016445f, 0.693151312f, 1.f);
  });
}
