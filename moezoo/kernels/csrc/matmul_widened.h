/* With many tokens, a strip's narrow codes are widened to bytes once, not in every tile. The bits are the same. */
#pragma once
#include "matmul_int.h"

enum { WIDEN_COLS = 8192 }; /* bounds the scratch */

#ifdef HAS_BYTE_DOT
enum { WIDEN_TOKENS = 48 }; /* on Zen 4, int8 is level at 33, and 10% faster at 64 */

/* In the zero's steps, a narrow code less its zero fits in a byte. Returns 0 if a zero is too large for that. */
INLINE int widen_strip(mz_format format, const mz_matrix *w, size_t row, uint8_t *bytes) {
    vi largest = vi_set(0);
    for (size_t r = row; r < row + MZ_STRIP; r += MZ_PANEL) {
        const uint8_t *codes = first_codes(w, r), *zeros = w->zeros + first_scale(w, r);
        for (size_t col = 0; col < w->cols; col += MZ_GROUP, codes += group_bytes(format), zeros += MZ_PANEL) {
            const vi zero = vi_load_u8(zeros);
            const vu offsets = (vu)(MIDDLE_CODE - zero) * 0x01010101;
            largest = vi_max(largest, zero);
            UNROLLED (int quad = 0; quad < QUADS; quad++, bytes += sizeof(vi))
                vf_store(bytes, (vf)((vu)load_codes(format, codes, quad) * zero_steps(format) + offsets));
        }
    }
    return vi_spread_max(largest)[0] <= MIDDLE_CODE;
}

/* The same bits as multiply_int, without its unpacking and its correction for the zeros in every tile.
   `bytes` is scratch for MZ_STRIP x WIDEN_COLS. Returns 0 where this does not apply. */
NOINLINE int multiply_widened(const mz_matrix *w, size_t row, const void *const *tokens, size_t count, float *out,
                              uint8_t *bytes, const uint8_t *next) {
    mz_matrix wide = *w;
    if (!is_narrow(w->format) || !w->zeros || w->scale_cols != MZ_GROUP || w->cols > WIDEN_COLS) return 0;
    if (!(w->format == MZ_INT5 ? widen_strip(MZ_INT5, &wide, row, bytes) : widen_strip(MZ_INT4, &wide, row, bytes)))
        return 0;
    wide.format = MZ_INT8, wide.data = bytes, wide.row_bytes = round_up(w->cols, MZ_GROUP), wide.zeros = NULL;
    wide.scales += first_scale(w, row) * scale_bytes(w);
    multiply_int(&wide, 0, tokens, count, out, next);
    const float step = 1.f / zero_steps(w->format);
    for (size_t i = 0; i < count * MZ_STRIP; i += LANES) vf_store(out + i, vf_load(out + i) * step);
    return 1;
}
#else
enum { WIDEN_TOKENS = 16 }; /* on Zen 3, int5 gains 13% here and 20% from 32; int4 and MXFP4 gain nothing */

/* The codes keep their values, so their sums still fit in 16 bits. Returns 0 for any other layout than our int5. */
NOINLINE int multiply_widened(const mz_matrix *w, size_t row, const void *const *tokens, size_t count, float *out,
                              uint8_t *bytes, const uint8_t *next) {
    if (w->format != MZ_INT5 || !w->zeros || w->cols > WIDEN_COLS) return 0;
    if (w->scale_cols != MZ_GROUP || w->scale_format != MZ_BFLOAT16) return 0;
    mz_matrix wide = *w;
    wide.data = bytes, wide.row_bytes = round_up(w->cols, MZ_GROUP);
    wide.format = INT5_BYTES, wide.scale_cols = MZ_GROUP, wide.scale_format = MZ_BFLOAT16;
    wide.scales += first_scale(w, row) * scale_bytes(w), wide.zeros += first_scale(w, row);
    for (size_t r = row; r < row + MZ_STRIP; r += MZ_PANEL) {
        const uint8_t *codes = first_codes(w, r);
        for (size_t col = 0; col < wide.cols; col += MZ_GROUP, codes += group_bytes(MZ_INT5))
            UNROLLED (int quad = 0; quad < QUADS; quad++)
                UNROLLED (int v = 0; v < PANEL_VECTORS; v++, bytes += sizeof(vi))
                    vf_store(bytes, (vf)load_codes(MZ_INT5, codes + v * sizeof(vi), quad));
    }
    int_strip(INT5_BYTES, 0, &wide, 0, tokens, count, out, next);
    return 1;
}
#endif
