// Makes the kernels' AVX-512 code run on AVX2, through SIMDe's portable copies of its instructions.
#define SIMDE_NO_INLINE
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>

#include <cmath>

#define __m512bh(v) (v)
#define _mm512_cmp_ps_mask simde_mm512_cmp_ps_mask
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_maskz_max_ps simde_mm512_maskz_max_ps
#define _mm512_permutex2var_ps simde_mm512_permutex2var_ps
#define _mm512_set1_epi16 simde_mm512_set1_epi16
#define _mm512_set1_ps simde_mm512_set1_ps
#define _mm512_unpackhi_epi16 simde_mm512_unpackhi_epi16
#define _mm512_unpacklo_epi16 simde_mm512_unpacklo_epi16

// SIMDe 0.7 lacks these, or has them with other rules for infinities and the order of sums.
#define _mm512_maskz_cvtepi32_epi16(all, v) __builtin_convertvector(Words(v), Halves)
#define _mm512_maskz_cvtepi32_epi8(all, v) __builtin_convertvector(Words(v), Bytes)
#define _mm512_cvtneps_pbh(v) \
  Narrow(Words((Unsigned(v) + 0x7fff + (Unsigned(v) >> 16 & 1)) >> 16))
#define _mm512_maskz_reduce_ps(all, v, mode) \
  EachPair(v, v, [](float x, float) { return std::isinf(x) ? 0 : x - std::floor(x); })
#define _mm512_maskz_scalef_ps(all, v, powers) \
  EachPair(v, powers, [](float x, float n) { return x * std::exp2(std::floor(n)); })
#define _mm512_dpbf16_ps(sums, a, b)                                \
  Fma(Reals(Unsigned(a) << 16), Reals(Unsigned(b) << 16), \
      Fma(Reals((a) & ~0xffff), Reals((b) & ~0xffff), sums))
#define _mm512_maskz_cvtepu16_epi32(all, v) __builtin_convertvector(Halves(v), Words)

template <typename Vector, typename Function>
Vector EachPair(Vector a, Vector b, Function function) {
  for (int lane = 0; lane < 16; ++lane) a[lane] = function(a[lane], b[lane]);
  return a;
}

// No register is this wide.
#define InRegister(v) (v)
#define Accumulate Fma

#define __AVX512BW__
#if LEVEL > 0
#define __AVX512VNNI__
#endif
#if LEVEL > 1
#define __AVX512BF16__
#endif
