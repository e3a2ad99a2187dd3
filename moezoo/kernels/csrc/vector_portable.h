/* Any little-endian CPU: no intrinsics. The compiler maps 128-bit vectors to SSE2, NEON or scalar code. */
#pragma once
#define LANES 4
#define FLOAT_TOKENS 4
#define INT_TOKENS 2
#define DOT_TOKENS 2
#include "vector_types.h"

typedef uint16_t vu16 __attribute__((vector_size(16)));
typedef uint8_t vu8 __attribute__((vector_size(16)));

INLINE vf vf_fma(vf a, vf b, vf c) { return a * b + c; }
INLINE vf vf_min(vf bound, vf x) { return vf_select(bound < x, bound, x); }
INLINE vf vf_max(vf bound, vf x) { return vf_select(bound > x, bound, x); }
INLINE vf vf_nearest(vf x) { return vf_select((x < 0x1p22f) & (x > -0x1p22f), x + 0x1.8p23f - 0x1.8p23f, x); }
INLINE vi vi_max(vi a, vi b) { return (vi)vf_select(a > b, (vf)a, (vf)b); }
INLINE vi vi_load_u8(const uint8_t *p) { return (vi){p[0], p[1], p[2], p[3]}; }

INLINE vi vi_load_i8(const uint8_t *p) { return (vi){(int8_t)p[0], (int8_t)p[1], (int8_t)p[2], (int8_t)p[3]}; }
INLINE vi vi_load_u16(const uint8_t *p) {
    uint16_t h[4];
    __builtin_memcpy(h, p, sizeof h);
    return (vi){h[0], h[1], h[2], h[3]};
}

INLINE vf vf_load_f16(const uint8_t *p) {
    const vi half = vi_load_u16(p), magnitude = (half & 0x7fff) << 13;
    /* The product moves the exponent's bias from 15 to 127, subnormals included. */
    const vf finite = (vf)magnitude * 0x1p112f, infinite_or_nan = (vf)(magnitude | 0x7f800000);
    return (vf)((vu)vf_select((half & 0x7c00) == 0x7c00, infinite_or_nan, finite) | (vu)(half & 0x8000) << 16);
}

INLINE void vf_store_f16(void *p, vf v) {
    const vu magnitude = (vu)v & 0x7fffffff;
    const vu normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13; /* ties to even */
    const vu subnormal = (vu)((vf)magnitude + 0.5f) - 0x3f000000;                       /* the sum does the rounding */
    uint16_t halves[4];
    for (int i = 0; i < 4; i++) {
        const uint32_t m = magnitude[i];
        const uint32_t bits = m > 0x7f800000    ? 0x7e00
                              : m >= 0x47800000 ? 0x7c00
                              : m < 0x38800000  ? subnormal[i]
                                                : normal[i];
        halves[i] = (uint16_t)(bits | (((vu)v)[i] >> 16 & 0x8000));
    }
    __builtin_memcpy(p, halves, sizeof halves);
}

INLINE vf vf_load_fp8(const uint8_t *p) {
    uint16_t halves[4];
    for (int i = 0; i < 4; i++) halves[i] = (uint16_t)((p[i] & 0x80) << 8 | (p[i] & 0x7f) << 7);
    return vf_load_f16((const uint8_t *)halves);
}

INLINE vi vi_fp8_as_f16(const uint8_t *p) {
    vu16 halves = {0};
    for (int i = 0; i < 8; i++) halves[i] = (uint16_t)((p[i] & 0x80) << 8 | (p[i] & 0x7f) << 7);
    return (vi)halves;
}

INLINE void vi_store_i8(int8_t *p, vi v) {
    for (int i = 0; i < 4; i++) p[i] = (int8_t)v[i];
}

INLINE void vf_sum4(float *out, const vf v[4]) {
    for (int i = 0; i < 4; i++) out[i] = (v[i][0] + v[i][1]) + (v[i][2] + v[i][3]);
}

INLINE vi16 vi_pairs(vi u, vi s) {
    return ((vi16)u & 0xff) * ((vi16)((vu16)s << 8) >> 8) + (vi16)((vu16)u >> 8) * ((vi16)s >> 8);
}

INLINE vi vi_widen(vi16 pairs) { return ((vi)((vu)pairs << 16) >> 16) + ((vi)pairs >> 16); }

INLINE vi vi_lookup(const uint8_t table[16], vi index) {
    vu8 bytes = (vu8)index;
    for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
    return (vi)bytes;
}

INLINE void vi_transpose(vi rows[4]) {
    const vi a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    UNROLLED (int i = 0; i < 4; i++) rows[i] = (vi){a[i], b[i], c[i], d[i]};
}
