/* AArch64's NEON, with or without the dot product and i8mm: 32 registers of 128 bits. */
#pragma once
#include <arm_neon.h>
#define LANES 4
#define FLOAT_TOKENS 8 /* 16 sums, 2 weights, and four inputs of each token in one register */
#define DOT_TOKENS 6   /* 24 sums, 4 weights, 1 input */
#define INT_TOKENS 6   /* 12 integer sums, 6 inputs and up to 8 weights; some float sums wait on the stack */
#include "vector_types.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf vf_min(vf bound, vf x) { return vminq_f32(bound, x); }
INLINE vf vf_max(vf bound, vf x) { return vmaxq_f32(bound, x); }
INLINE vf vf_nearest(vf x) { return vrndnq_f32(x); }
INLINE vi vi_max(vi a, vi b) { return vmaxq_s32(a, b); }
INLINE vf vf_load_f16(const uint8_t *p) { return vcvt_f32_f16((float16x4_t)vld1_u8(p)); }
INLINE void vf_store_f16(void *p, vf v) { vst1_u8(p, (uint8x8_t)vcvt_f16_f32(v)); }
INLINE vi vi_load_u16(const uint8_t *p) { return (vi)vmovl_u16((uint16x4_t)vld1_u8(p)); }
INLINE vi vi_lookup(const uint8_t table[16], vi index) { return (vi)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)index); }

INLINE int8x8_t load_four_bytes(const uint8_t *p) {
    int32_t bytes;
    __builtin_memcpy(&bytes, p, 4);
    return (int8x8_t)vdup_n_s32(bytes);
}

INLINE vi vi_load_u8(const uint8_t *p) { return (vi)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)load_four_bytes(p)))); }
INLINE vi vi_load_i8(const uint8_t *p) { return vmovl_s16(vget_low_s16(vmovl_s8(load_four_bytes(p)))); }
INLINE int16x8_t fp8_as_f16(int8x8_t codes) { return vshll_n_s8(codes, 7) & (short)0xbfff; }
INLINE vf vf_load_fp8(const uint8_t *p) {
    return vcvt_f32_f16((float16x4_t)vget_low_s16(fp8_as_f16(load_four_bytes(p))));
}
INLINE vi vi_fp8_as_f16(const uint8_t *p) { return (vi)fp8_as_f16((int8x8_t)vld1_u8(p)); }

INLINE void vi_store_i8(int8_t *p, vi v) {
    const int32_t bytes = vget_lane_s32((int32x2_t)vqmovn_s16(vcombine_s16(vqmovn_s32(v), vdup_n_s16(0))), 0);
    __builtin_memcpy(p, &bytes, 4);
}

INLINE void vf_sum4(float *out, const vf v[4]) {
    vf_store(out, vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])));
}

/* The low halves of a and b, or the high. */
INLINE vi vi_halves(vi a, vi b, const int high) {
    return (vi)(high ? vzip2q_s64((int64x2_t)a, (int64x2_t)b) : vzip1q_s64((int64x2_t)a, (int64x2_t)b));
}

INLINE void vi_transpose(vi rows[4]) {
    const vi top[2] = {vzip1q_s32(rows[0], rows[1]), vzip2q_s32(rows[0], rows[1])};
    const vi bottom[2] = {vzip1q_s32(rows[2], rows[3]), vzip2q_s32(rows[2], rows[3])};
    UNROLLED (int i = 0; i < 4; i++) rows[i] = vi_halves(top[i / 2], bottom[i / 2], i % 2);
}

/* A product can take its second operand from a lane, so one load serves four quads. */
#define HAS_BYTE_DOT
#define HAS_LANE_DOT
#define WITH_LANE(lane, product, ...)                                                                                  \
    (lane == 0   ? product(__VA_ARGS__, 0)                                                                             \
     : lane == 1 ? product(__VA_ARGS__, 1)                                                                             \
     : lane == 2 ? product(__VA_ARGS__, 2)                                                                             \
                 : product(__VA_ARGS__, 3))

#ifdef __ARM_FEATURE_MATMUL_INT8
#define HAS_BYTE_MATMUL
INLINE vi vi_lane_dot(vi sum, vi u, vi s, const int lane) {
    return WITH_LANE(lane, vusdotq_laneq_s32, sum, (uint8x16_t)u, (int8x16_t)s);
}

/* Two rows of eight unsigned bytes by two of eight signed ones: lane 2i + j gains u[i] . s[j]. */
INLINE vi vi_byte_matmul(vi sum, vi u, vi s) { return vusmmlaq_s32(sum, (uint8x16_t)u, (int8x16_t)s); }
#else
#define BYTE_DOT_IS_SIGNED /* the weights too */
INLINE vi vi_lane_dot(vi sum, vi w, vi s, const int lane) {
#ifdef __ARM_FEATURE_DOTPROD
    return WITH_LANE(lane, vdotq_laneq_s32, sum, (int8x16_t)w, (int8x16_t)s);
#else /* an input is never -128, so two products fit in 16 bits */
    const int8x16_t weights = (int8x16_t)w, inputs = (int8x16_t)vi_set(s[lane]);
    const int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
    return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(weights, inputs)));
#endif
}
#endif

INLINE vi vi_byte_dot(vi sum, vi u, vi s) { return vi_lane_dot(sum, u, s, 0); } /* every lane of s is the same */
