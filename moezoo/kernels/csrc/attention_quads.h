/* Attention sees a vector as quads: runs of four lanes, each of which belongs to one query.

     vi_broadcast_quad(p)     16 bytes, in every quad
     vf_broadcast_halves(p)   four float16 values, in every quad
     vf_sum_quads(v)          lane i of each quad = the sum of that quad of v[i]
     vi_round_run(a, b)       a then b, as bfloat16
     vi_round_pairs(a, b)     each lane of a beside that of b, as bfloat16 */
#pragma once
#include "common.h"

enum { QUAD = 4, QUAD_BYTES = 16, VECTOR_QUERIES = LANES / QUAD };

#if LANES == 16
enum { SCORE_VECTORS = 6, SUM_QUERIES = 6, SUM_VECTORS = 4 }; /* 24 sums in either tile */
INLINE vi vi_broadcast_quad(const void *p) { return (vi)_mm512_broadcast_i32x4(_mm_loadu_si128(p)); }
INLINE vf vf_broadcast_halves(const void *p) { return _mm512_cvtph_ps(_mm256_broadcastq_epi64(_mm_loadl_epi64(p))); }

INLINE vf vf_sum_quads(const vf v[QUAD]) {
    const vf low = _mm512_shuffle_ps(v[0], v[1], 0x44) + _mm512_shuffle_ps(v[0], v[1], 0xee);
    const vf high = _mm512_shuffle_ps(v[2], v[3], 0x44) + _mm512_shuffle_ps(v[2], v[3], 0xee);
    return _mm512_shuffle_ps(low, high, 0x88) + _mm512_shuffle_ps(low, high, 0xdd);
}
#elif LANES == 8
enum { SCORE_VECTORS = 3, SUM_QUERIES = 6, SUM_VECTORS = 2 }; /* 12 sums */
INLINE vi vi_broadcast_quad(const void *p) { return (vi)_mm256_broadcastsi128_si256(_mm_loadu_si128(p)); }
INLINE vf vf_broadcast_halves(const void *p) { return _mm256_cvtph_ps(_mm_broadcastq_epi64(_mm_loadl_epi64(p))); }

INLINE vf vf_sum_quads(const vf v[QUAD]) {
    const vf low = _mm256_shuffle_ps(v[0], v[1], 0x44) + _mm256_shuffle_ps(v[0], v[1], 0xee);
    const vf high = _mm256_shuffle_ps(v[2], v[3], 0x44) + _mm256_shuffle_ps(v[2], v[3], 0xee);
    return _mm256_shuffle_ps(low, high, 0x88) + _mm256_shuffle_ps(low, high, 0xdd);
}
#else
#ifdef __aarch64__
enum { SCORE_VECTORS = 6, SUM_QUERIES = 6, SUM_VECTORS = 4 }; /* 24 sums */
#else
enum { SCORE_VECTORS = 2, SUM_QUERIES = 4, SUM_VECTORS = 2 }; /* 8 sums */
#endif
INLINE vi vi_broadcast_quad(const void *p) { return vi_load(p); }
INLINE vf vf_broadcast_halves(const void *p) { return vf_load_f16(p); }

INLINE vf vf_sum_quads(const vf v[QUAD]) {
    float sums[QUAD];
    vf_sum4(sums, v);
    return vf_load(sums);
}
#endif

#ifdef HAS_TILES
enum { ROUNDS_ON_TILES = 1 };
#else
enum { ROUNDS_ON_TILES = 0 };
#endif

enum {
    QUERY_TILE = ROUNDS_ON_TILES ? 32 : 24, /* go from scores to sums together, in L1 */
    KEY_BLOCK = 128,                        /* at most */
    SUM_STRIP = SUM_VECTORS * LANES,        /* channels of the values */
    TILE_LANES = QUERY_TILE * QUAD,         /* from one quad of keys to the next, among the scores */
};

/* The largest lane of each quad, in all four. */
INLINE vf vf_max_quads(vf v) {
    v = vf_max(v, (vf)vi_swap_lanes((vi)v, 1));
    return vf_max(v, (vf)vi_swap_lanes((vi)v, 2));
}

#ifdef HAS_PAIR_DOT
enum { CAN_ROUND = 1 };
/* Not the one instruction that converts both, on which Bochs 3.0 and the hardware disagree. */
INLINE vi vi_round_run(vf a, vf b) {
    const __m512i low = _mm512_castsi256_si512((__m256i)_mm512_cvtneps_pbh(a));
    return (vi)_mm512_inserti64x4(low, (__m256i)_mm512_cvtneps_pbh(b), 1);
}

INLINE vi vi_round_pairs(vf a, vf b) {
    const vi order = vi_lane_index() * 0x10001 + (LANES << 16);
    return (vi)_mm512_permutexvar_epi16((__m512i)order, (__m512i)vi_round_run(a, b));
}
#else
enum { CAN_ROUND = 0 };
#endif

/* A word is the four bytes that a lane multiplies at once: a float32 or, if `rounded`, a pair of bfloat16. */
INLINE size_t word_values(const int rounded) { return rounded ? 2 : 1; }

INLINE vf multiply_words(const int rounded, vf sum, vi a, vi b) {
#ifdef HAS_PAIR_DOT
    if (rounded) return vf_pair_dot(sum, a, b);
#endif
    return vf_fma((vf)a, (vf)b, sum);
}

/* The words of a or, if `rounded`, of a then b. */
INLINE vi words_along(const int rounded, vf a, vf b) {
#ifdef HAS_PAIR_DOT
    if (rounded) return vi_round_run(a, b);
#endif
    return (vi)a;
}

/* The words of a or, if `rounded`, of a beside b. */
INLINE vi words_across(const int rounded, vf a, vf b) {
#ifdef HAS_PAIR_DOT
    if (rounded) return vi_round_pairs(a, b);
#endif
    return (vi)a;
}
