/* AVX-512 F, BW and VL, with or without VNNI, BF16 and AMX: 32 registers of 512 bits. */
#pragma once
#include <immintrin.h>
#define LANES 16
#define FLOAT_TOKENS 10 /* 20 sums, 2 weights, 1 input; with 12 the tokens' addresses spill */
#define INT_TOKENS 6    /* 12 integer and 12 float sums, 2 weights, 1 input, and constants */
#define DOT_TOKENS 6    /* 24 sums, 4 weights, 1 input */
#include "vector_types.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf vf_min(vf bound, vf x) { return _mm512_min_ps(bound, x); }
INLINE vf vf_max(vf bound, vf x) { return _mm512_max_ps(bound, x); }
INLINE vf vf_nearest(vf x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE vi vi_max(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE vf vf_load_f16(const uint8_t *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)p)); }
INLINE void vf_store_f16(void *p, vf v) { _mm256_storeu_si256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
INLINE vi vi_load_u8(const uint8_t *p) { return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)p)); }
INLINE vi vi_load_i8(const uint8_t *p) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)p)); }
INLINE vi vi_load_u16(const uint8_t *p) { return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)p)); }
INLINE void vi_store_i8(int8_t *p, vi v) { _mm_storeu_si128((void *)p, _mm512_cvtsepi32_epi8((__m512i)v)); }
INLINE vi16 vi_pairs(vi u, vi s) { return (vi16)_mm512_maddubs_epi16((__m512i)u, (__m512i)s); }
INLINE vi vi_widen(vi16 pairs) { return (vi)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }

INLINE vf vf_load_fp8(const uint8_t *p) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)p)), 7);
    return _mm512_cvtph_ps(shifted & _mm256_set1_epi16((short)0xbfff));
}

INLINE vi vi_fp8_as_f16(const uint8_t *p) {
    return (vi)((vi16)_mm512_slli_epi16(_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)p)), 7) & (short)0xbfff);
}

#ifdef __AVX512VNNI__
#define HAS_BYTE_DOT
INLINE vi vi_byte_dot(vi sum, vi u, vi s) { return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)u, (__m512i)s); }
#endif

#ifdef __AVX512BF16__
#define HAS_PAIR_DOT
INLINE vf vf_pair_dot(vf sum, vi a, vi b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#endif

#if defined(__AMX_TILE__) || defined(__AMXTILE__)
#define HAS_TILES
#endif

INLINE void vf_sum4(float *out, const vf v[4]) {
    const __m512 low = _mm512_unpacklo_ps(v[0], v[1]) + _mm512_unpackhi_ps(v[0], v[1]);
    const __m512 high = _mm512_unpacklo_ps(v[2], v[3]) + _mm512_unpackhi_ps(v[2], v[3]);
    __m512 sums = _mm512_shuffle_ps(low, high, 0x44) + _mm512_shuffle_ps(low, high, 0xee);
    sums += _mm512_shuffle_f32x4(sums, sums, 0xee);
    _mm_storeu_ps(out, _mm512_castps512_ps128(sums) + _mm512_extractf32x4_ps(sums, 1));
}

INLINE vi vi_lookup(const uint8_t table[16], vi index) {
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)index);
}

INLINE void vi_transpose(vi rows[16]) {
    __m512i pairs[16], quads[16];
    UNROLLED (int i = 0; i < 16; i += 2) {
        pairs[i] = _mm512_unpacklo_epi32((__m512i)rows[i], (__m512i)rows[i + 1]);
        pairs[i + 1] = _mm512_unpackhi_epi32((__m512i)rows[i], (__m512i)rows[i + 1]);
    }
    UNROLLED (int i = 0; i < 16; i += 2) {
        const int from = i / 4 * 4 + i / 2 % 2;
        quads[i] = _mm512_unpacklo_epi64(pairs[from], pairs[from + 2]);
        quads[i + 1] = _mm512_unpackhi_epi64(pairs[from], pairs[from + 2]);
    }
    UNROLLED (int i = 0; i < 4; i++) { /* what is left is a 4 x 4 transpose of 128-bit blocks */
        const __m512i even_top = _mm512_shuffle_i32x4(quads[i], quads[i + 4], 0x88);
        const __m512i odd_top = _mm512_shuffle_i32x4(quads[i], quads[i + 4], 0xdd);
        const __m512i even_bottom = _mm512_shuffle_i32x4(quads[i + 8], quads[i + 12], 0x88);
        const __m512i odd_bottom = _mm512_shuffle_i32x4(quads[i + 8], quads[i + 12], 0xdd);
        rows[i] = (vi)_mm512_shuffle_i32x4(even_top, even_bottom, 0x88);
        rows[i + 4] = (vi)_mm512_shuffle_i32x4(odd_top, odd_bottom, 0x88);
        rows[i + 8] = (vi)_mm512_shuffle_i32x4(even_top, even_bottom, 0xdd);
        rows[i + 12] = (vi)_mm512_shuffle_i32x4(odd_top, odd_bottom, 0xdd);
    }
}
