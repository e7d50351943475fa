// The vector type, and all that differs between instruction sets. The compiler's flags choose one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#define UNROLLED _Pragma("GCC unroll 32")
#ifdef __OPTIMIZE__
#define INLINED __attribute__((always_inline))
#else
#define INLINED
#endif
#define INLINE inline INLINED
#define NOINLINE __attribute__((noinline))

// A tile of sums is kTileRows by kTileVectors, which leaves a few registers for its operands.
#if defined(__AVX512BW__)
#include <immintrin.h>
constexpr int kLanes = 16, kTileVectors = 4;
#define X86(operation) _mm512_##operation
using Native = __m512i;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr int kLanes = 8, kTileVectors = 2;
#define X86(operation) _mm256_##operation
using Native = __m256i;
#else
#include <arm_neon.h>
constexpr int kLanes = 4, kTileVectors = 4;
#endif
constexpr int kTileRows = 6;

template <typename T, int kCount = kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
using Word = int32_t;  // Any 32 bits: a float, two bfloat16s or four bytes.
using Half = uint16_t;
using Reals = VectorOf<float>::Type;
using Words = VectorOf<Word>::Type;
using Unsigned = VectorOf<uint32_t>::Type;
using Halves = VectorOf<Half>::Type;
using Bytes = VectorOf<int8_t>::Type;
using HalfPairs = VectorOf<Half, 2 * kLanes>::Type;

#ifdef X86

INLINE Reals Fma(Reals a, Reals b, Reals c) { return X86(fmadd_ps)(a, b, c); }

// Keeps the compiler from loading a value again at each use, and from reordering sums.
#ifndef InRegister  // An emulation does without these.
template <typename Vector>
INLINE Vector InRegister(Vector v) {
  asm volatile("" : "+v"(v));
  return v;
}

// `Fma` that leaves the sum in its register. The compiler's own choices run out of registers.
INLINE Reals Accumulate(Reals a, Reals b, Reals sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

// Denormal numbers count as zero while this lives. They would be very slow.
struct FlushDenormals {
  FlushDenormals() { _mm_setcsr(before | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before); }
  unsigned before = _mm_getcsr();
};

// Whether even a sequential read gains from software prefetching. It does on Zen 1 and Zen 3.
INLINE bool NeedsPrefetching() { return kLanes == 8 && __builtin_cpu_is("amd"); }

// x86 multiplies unsigned bytes by signed ones, so each int8 weight is stored with this added.
constexpr int kWeightOffset = 128;

#ifdef __AVX512VNNI__
using ByteSums = Words;
INLINE Words DotBytes(Words sums, Words inputs, Words weights) {
  return Words(_mm512_dpbusd_epi32(Native(sums), Native(weights), Native(inputs)));
}
#else
using ByteSums = HalfPairs;
INLINE HalfPairs DotBytes(HalfPairs sums, Words inputs, Words weights) {
  return sums + HalfPairs(X86(maddubs_epi16)(Native(weights), Native(inputs)));
}
#endif

#ifdef __AVX512BW__
// A bit for each lane that is over the bound.
INLINE unsigned Over(Reals v, float bound) {
  return _mm512_cmp_ps_mask(v, _mm512_set1_ps(bound), _CMP_GT_OQ);
}
// GCC 12 gives a false warning for these without a mask.
INLINE Reals Max(Reals a, Reals b) { return _mm512_maskz_max_ps(0xffff, a, b); }
INLINE Words Widen(Halves v) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(v))); }
INLINE Halves Narrow(Words v) { return Halves(_mm512_maskz_cvtepi32_epi16(0xffff, Native(v))); }
INLINE Bytes LowBytes(Words v) { return Bytes(_mm512_maskz_cvtepi32_epi8(0xffff, Native(v))); }
#else
INLINE Reals Floor(Reals v) { return _mm256_floor_ps(v); }
INLINE unsigned Over(Reals v, float bound) { return _mm256_movemask_ps(Reals(v > bound)); }
INLINE Reals Max(Reals a, Reals b) { return _mm256_max_ps(a, b); }
INLINE Words Widen(Halves v) { return Words(_mm256_cvtepu16_epi32(__m128i(v))); }
INLINE Halves Narrow(Words v) {
  return Halves(
      _mm_packus_epi32(_mm256_castsi256_si128(Native(v)), _mm256_extracti128_si256(Native(v), 1)));
}
INLINE Bytes LowBytes(Words v) {
  Native fours = _mm256_shuffle_epi8(Native(v), _mm256_set1_epi32(0x0c080400));
  return Bytes(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1))[0]);
}
#endif

// The sum of each word's two signed halves.
INLINE Words AddHalves(Words v) { return Words(X86(madd_epi16)(Native(v), X86(set1_epi16)(1))); }

#else  // NEON

INLINE Reals Fma(Reals a, Reals b, Reals c) { return vfmaq_f32(c, a, b); }
INLINE Reals Accumulate(Reals a, Reals b, Reals sum) { return vfmaq_f32(sum, a, b); }
INLINE Reals Max(Reals a, Reals b) { return vmaxnmq_f32(a, b); }
INLINE Reals Floor(Reals v) { return vrndmq_f32(v); }

template <typename Vector>
INLINE Vector InRegister(Vector v) {
  asm volatile("" : "+w"(v));
  return v;
}

struct FlushDenormals {
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before));
    asm volatile("msr fpcr, %0" ::"r"(before | 1 << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" ::"r"(before)); }
  uint64_t before;
};

INLINE bool NeedsPrefetching() { return false; }

constexpr int kWeightOffset = 0;
using ByteSums = Words;
INLINE Words DotBytes(Words sums, Words inputs, Words weights) {
  return vdotq_s32(sums, int8x16_t(inputs), int8x16_t(weights));
}

INLINE unsigned Over(Reals v, float bound) { return vaddvq_s32((v > bound) & Words{1, 2, 4, 8}); }
INLINE Words Widen(Halves v) { return Words(vmovl_u16(v)); }
INLINE Halves Narrow(Words v) { return __builtin_convertvector(v, Halves); }
INLINE Bytes LowBytes(Words v) { return __builtin_convertvector(v, Bytes); }
INLINE Words AddHalves(Words v) { return vpaddlq_s16(int16x8_t(v)); }

#endif

constexpr bool kSumsBytesIn16Bits = sizeof(ByteSums{}[0]) == 2;

// 2^x for x < 128, given a function for 0 <= x < 1. It is zero for a very negative x.
template <typename OfFraction>
INLINE Reals ScaleByPowerOfTwo(Reals x, OfFraction of_fraction) {
#ifdef __AVX512BW__
  Reals fraction = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xffff, of_fraction(fraction), x);
#else
  x = x < -127 ? -127 : x;
  Reals whole = Floor(x);
  return of_fraction(x - whole) * Reals(Unsigned(whole + (0x1p23f + 127)) << 23);
#endif
}

#ifdef __AVX512BF16__
constexpr bool kMultipliesBfloat16 = true;

// The same as two `Fma`s: of the high halves of each word, then of the low halves.
INLINE Reals DotHalves(Reals sums, Words inputs, Words weights) {
  return _mm512_dpbf16_ps(sums, __m512bh(inputs), __m512bh(weights));
}
INLINE Halves ToBfloat16(Reals v) { return Halves(_mm512_cvtneps_pbh(v)); }

// Words that have an item of `high` and the same item of `low`. Of each eight items, the first four
// go to part 0 and the others to part 1. `InOrder` undoes that, for sums of those words.
INLINE Words PairHalves(Words high, Words low, int part) {
  return Words(part ? _mm512_unpackhi_epi16(Native(low), Native(high))
                    : _mm512_unpacklo_epi16(Native(low), Native(high)));
}
INLINE Reals InOrder(Reals part0, Reals part1, int half) {
  Words lanes = Words{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23} + 8 * half;
  return _mm512_permutex2var_ps(part0, Native(lanes), part1);
}
#else
constexpr bool kMultipliesBfloat16 = false;
Reals DotHalves(Reals sums, Words inputs, Words weights);
Words PairHalves(Words high, Words low, int part);
Reals InOrder(Reals part0, Reals part1, int half);

// Rounds to the nearest, and a tie to the even one.
INLINE Halves ToBfloat16(Reals v) {
  Unsigned bits = Unsigned(v);
  return Narrow(Words((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}
#endif
