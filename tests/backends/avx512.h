// Makes the kernels' AVX-512 code run on AVX2, through SIMDe's portable copies of its instructions.
#define SIMDE_NO_INLINE
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/set1.h>

#define __m512bh(v) __builtin_bit_cast(simde__m512bh, v)
#define _mm512_cmp_ps_mask simde_mm512_cmp_ps_mask
#define _mm512_dpbf16_ps simde_mm512_dpbf16_ps
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_maskz_max_ps simde_mm512_maskz_max_ps
#define _mm512_set1_epi16 simde_mm512_set1_epi16
#define _mm512_set1_ps simde_mm512_set1_ps
// SIMDe 0.7 lacks this one.
#define _mm512_maskz_cvtepu16_epi32(all, v) __builtin_convertvector(Halves(v), Words)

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
