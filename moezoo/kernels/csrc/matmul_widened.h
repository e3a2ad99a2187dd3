/* With many tokens, a strip's codes are unpacked to bytes once, not in every tile. The bits are the same. */
#pragma once
#include "codebooks.h"
#include "matmul_int.h"

enum {
    WIDEN_COLS = 2048, /* at a time */
    WIDENED_BYTES = MZ_STRIP * WIDEN_COLS / MZ_GROUP * 12 * 4,
#ifdef HAS_BYTE_DOT
    WIDEN_TOKENS = 48, /* on Zen 4, int4 is level at 33, and 10% faster at 64 */
#else
    WIDEN_TOKENS = 16, /* on Zen 3, int5 gains 13% here and 20% from 32 */
#endif
};

/* Or the format itself, where widening would gain nothing. */
INLINE mz_format widened_format(mz_format format) {
    const mz_layout layout = MZ_LAYOUTS[format];
    if (layout.levels == MZ_CODEBOOK) return layout.span == 16 ? MZ_CENTRED_16 : MZ_CENTRED_32;
#ifdef HAS_BYTE_DOT
    if (is_narrow(format)) return MZ_CENTRED_32; /* in the zero's steps, a code less its zero fits in a byte */
    if (layout.levels == MZ_NARROW_TABLE) return MZ_CENTRED_32;
#endif
    if (format == MZ_Q4_K) return MZ_SMALL_MINS;
    if (format == MZ_NL4) return MZ_SMALL_16;
    if (!(layout.lines & (layout.lines - 1))) return format; /* one plane is unpacked as fast as bytes are loaded */
    return layout.has_mins ? MZ_SMALL_MINS : sum_quads(format) < QUADS ? MZ_SMALL_16 : MZ_SMALL_32;
}

/* Returns 0 if a zero is too large to be taken from its codes. */
INLINE int widen_strip(mz_format format, const mz_matrix *matrix, size_t row, size_t col, size_t cols, uint8_t *bytes) {
    const mz_matrix w = *matrix;
    const mz_format wide = widened_format(format);
    const size_t groups = ceil_div(cols, MZ_GROUP);
    vf largest = vf_set(0);
    for (size_t r = 0; r < MZ_STRIP; r += LANES) {
        uint8_t *out = bytes + r / MZ_PANEL * groups * group_bytes(wide) + r % MZ_PANEL * 4;
        for (size_t k = col; k < col + cols; k += MZ_GROUP, out += group_bytes(wide)) {
            decoded_group group;
            decode_group(format, &w, find_group(format, &w, row + r, k), &group);
            if (is_narrow(format) && wide == MZ_CENTRED_32) {
                const vf zero = group.spans[0].offset * (float)zero_steps(format);
                const vu offsets = (vu)vf_to_int((float)MIDDLE_CODE - zero) * 0x01010101;
                UNROLLED (int quad = 0; quad < QUADS; quad++)
                    group.quads[quad] = (vi)((vu)group.quads[quad] * zero_steps(format) + offsets);
                group.spans[0].scale *= 1.f / zero_steps(format);
                largest = vf_max(largest, zero);
            }
            UNROLLED (int quad = 0; quad < QUADS; quad++) vf_store(out + quad * LINE_BYTES, (vf)group.quads[quad]);
            UNROLLED (int span = 0; span < span_count(wide); span++) {
                vf_store(out + (QUADS + 2 * span) * LINE_BYTES, group.spans[span % span_count(format)].scale);
                vf_store(out + (QUADS + 2 * span + 1) * LINE_BYTES, group.spans[span % span_count(format)].offset);
            }
        }
    }
    return vf_spread_max(largest)[0] <= MIDDLE_CODE;
}

NOINLINE int widen(const mz_matrix *w, size_t row, size_t col, size_t cols, uint8_t *bytes) {
#define WIDEN(known, ...)                                                                                              \
    if (widened_format(known) != known && w->format == known) return widen_strip(known, w, row, col, cols, bytes);
    MZ_PACKED_FORMATS(WIDEN)
#undef WIDEN
    return 0;
}

#define WIDENED_STRIP(known, ...)                                                                                      \
    NOINLINE void strip_##known(const mz_matrix *w, strip_product job) {                                               \
        const mz_matrix wide = *w;                                                                                     \
        int_strip(known, known == MZ_CENTRED_32, &wide, 0, job);                                                       \
    }
MZ_WIDENED_FORMATS(WIDENED_STRIP)

INLINE mz_matrix widened_strip(mz_format format, size_t cols, const uint8_t *bytes) {
    const size_t row_bytes = ceil_div(cols, MZ_GROUP) * group_bytes(format) / MZ_PANEL;
    return (mz_matrix){.format = format, .cols = cols, .data = bytes, .row_bytes = row_bytes};
}

/* The same as multiply_int. `bytes` is scratch of WIDENED_BYTES. Returns 0 where this does not apply. */
INLINE int multiply_widened(const mz_matrix *w, size_t row, const strip_product *whole, uint8_t *bytes) {
    if (whole->count < (MZ_LAYOUTS[w->format].levels == MZ_CODEBOOK ? STREAM_TOKENS + 1 : WIDEN_TOKENS)) return 0;
    strip_product job = *whole;
    for (size_t col = 0; col < w->cols; col += WIDEN_COLS) {
        const mz_matrix wide = widened_strip(widened_format(w->format), min_size(WIDEN_COLS, w->cols - col), bytes);
        if (!widen(w, row, col, wide.cols, bytes)) return 0;
        job.first_group = col / MZ_GROUP;
#define CALL(known, ...)                                                                                               \
    if (wide.format == known) strip_##known(&wide, job);
        MZ_WIDENED_FORMATS(CALL)
#undef CALL
        job.next += MZ_STRIP / MZ_PANEL * WIDEN_COLS / MZ_GROUP * job.next_group_bytes;
    }
    return 1;
}
