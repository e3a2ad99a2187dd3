/* AVX2 with FMA and F16C, with or without AVX-VNNI: 16 registers of 256 bits. */
#pragma once
#include <immintrin.h>
#define LANES 8
#define FLOAT_TOKENS 6 /* 12 sums, 2 weights, 1 input */
#define DOT_TOKENS 2   /* 8 sums, 4 weights, 1 input */
#ifdef __AVXVNNI__
#define INT_TOKENS 6 /* 12 integer sums, to hide a latency of 5 cycles on two ports; the float sums wait on the stack  \
                      */
#else
#define INT_TOKENS 4 /* 8 integer sums, 2 weights, 1 input, and products */
#endif
#include "vector_types.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vf_min(vf bound, vf x) { return _mm256_min_ps(bound, x); }
INLINE vf vf_max(vf bound, vf x) { return _mm256_max_ps(bound, x); }
INLINE vf vf_nearest(vf x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE vi vi_max(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vf vf_load_f16(const uint8_t *p) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)p)); }
INLINE void vf_store_f16(void *p, vf v) { _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
INLINE vi vi_load_u8(const uint8_t *p) { return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)p)); }
INLINE vi vi_load_i8(const uint8_t *p) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)p)); }
INLINE vi vi_load_u16(const uint8_t *p) { return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)p)); }
INLINE vi16 vi_pairs(vi u, vi s) { return (vi16)_mm256_maddubs_epi16((__m256i)u, (__m256i)s); }
INLINE vi vi_widen(vi16 pairs) { return (vi)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }

#ifdef __AVXVNNI__
#define HAS_BYTE_DOT
INLINE vi vi_byte_dot(vi sum, vi u, vi s) { return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)u, (__m256i)s); }
#endif

INLINE vf vf_load_fp8(const uint8_t *p) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)p)), 7);
    return _mm256_cvtph_ps(shifted & _mm_set1_epi16((short)0xbfff));
}

INLINE vi vi_fp8_as_f16(const uint8_t *p) {
    return (vi)((vi16)_mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)p)), 7) & (short)0xbfff);
}

INLINE void vi_store_i8(int8_t *p, vi v) {
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64((void *)p, _mm_packs_epi16(words, words));
}

INLINE void vf_sum4(float *out, const vf v[4]) {
    const __m256 sums = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    _mm_storeu_ps(out, _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1));
}

INLINE vi vi_lookup(const uint8_t table[16], vi index) {
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)index);
}

INLINE void vi_transpose(vi rows[8]) {
    __m256i pairs[8], quads[8];
    UNROLLED (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
    }
    UNROLLED (int i = 0; i < 8; i += 2) {
        const int from = i / 4 * 4 + i / 2 % 2;
        quads[i] = _mm256_unpacklo_epi64(pairs[from], pairs[from + 2]);
        quads[i + 1] = _mm256_unpackhi_epi64(pairs[from], pairs[from + 2]);
    }
    UNROLLED (int i = 0; i < 4; i++) {
        rows[i] = (vi)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = (vi)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31);
    }
}
