/* A strip of a packed format times tokens rounded to 8 bits. Each lane is one output row. */
#pragma once
#include "formats.h"

typedef struct {
    int8_t codes[MZ_GROUP];
    float scale;
    float minus_sum; /* of the codes: times a row's zero, it makes the unsigned weights signed */
    int32_t start;   /* the same times MIDDLE_CODE: where that is the zero, sums start here and need no correction */
} rounded_group;

/* Without VNNI, x86 adds two neighbouring byte products in 16 bits, and saturates. So the scale bounds the sum of
   each neighbouring pair as well as each value: a pair's codes add up to 128 at most, and 128 * 255 fits.
   That costs about a third of a bit, and saves a sign correction for every product. */
INLINE void round_group(const float *x, rounded_group *out) {
    vi largest = vi_set(0); /* compared as bits, so that a NaN wins and reaches the result */
    UNROLLED (int i = 0; i < MZ_GROUP; i += LANES) {
        const vf values = vf_load(x + i), pair_sums = values + (vf)vi_swap_lanes((vi)values, 1);
        largest = vi_max(largest, vi_max((vi)values & 0x7fffffff, (vi)pair_sums & 0x7fffffff));
    }
    const vf bound = vf_max(vf_set(1e-30f), (vf)vi_spread_max(largest)), inverse = 127.f / bound;
    vf sum = vf_set(0);
    UNROLLED (int i = 0; i < MZ_GROUP; i += LANES) {
        const vf rounded = vf_fma(vf_load(x + i), inverse, vf_set(ROUNDER));
        const vi codes = (vi)((vu)rounded << 24) >> 24;
        vi_store_i8(out->codes + i, codes);
        sum += vi_to_float(codes);
    }
    out->scale = bound[0] * (1.f / 127);
    out->minus_sum = -vf_sum(sum);
    out->start = MIDDLE_CODE * (int32_t)out->minus_sum;
}

/* Integer addition is associative, so GCC would put off the additions and spill every product. */
#ifdef __x86_64__
#define IN_REGISTER(v) "+v"(v)
#define KEEP_IN_REGISTER(v) __asm__("" : IN_REGISTER(v))
#else
#define IN_REGISTER(v) "+m"(v)
#define KEEP_IN_REGISTER(v) (void)0
#endif

/* One group's integer sum. Eight pairs of 5-bit products fit in 16 bits (8 * 128 * 31), so they widen only once. */
#ifdef HAS_BYTE_DOT
INLINE int sums_in_16_bits(mz_format format) { return (void)format, 0; }
#else
INLINE int sums_in_16_bits(mz_format format) { return format != MZ_INT8; }
INLINE vi vi_byte_dot(vi sum, vi u, vi s) { return sum + vi_widen(vi_pairs(u, s)); }
#endif

INLINE vi add_quad(mz_format format, int quad, vi sum, vi weights, vi inputs) {
    if (!sums_in_16_bits(format)) return vi_byte_dot(sum, weights, inputs);
    const vi16 pairs = (vi16)sum + vi_pairs(weights, inputs);
    return quad == QUADS - 1 ? vi_widen(pairs) : (vi)pairs;
}

enum {
    STREAM_TOKENS = 2, /* up to here a product is bound by memory */
    SCALE_LEAD = 512,  /* scales and zeros, which is at least STREAM_LEAD of codes */
};

/* For prefetch_stream, as measured on Zen 4 with 1,024 to 4,096 columns. */
INLINE int is_busy(mz_format format, int count) { return is_narrow(format) || (format == MZ_MXFP4 && count > 1); }

/* Whether every zero is MIDDLE_CODE. That leaves 10 multiplications a group for each vector of sums, not 11. */
INLINE int is_centred(mz_format format, const mz_matrix *w) {
    return format == MZ_INT8 ? !w->zeros : format == MZ_MXFP4 && (int)FP4_ZERO == MIDDLE_CODE;
}

/* `vectors` * LANES rows by `count` tokens. With each group, `ahead_bytes` more from `ahead` are prefetched.
   A `streaming` tile is one panel, and instead prefetches just ahead of itself. */
INLINE void int_tile(mz_format format, const int centred, const int count, const int streaming, const mz_matrix *w,
                     size_t row, const void *const *tokens, float *out, const uint8_t *ahead, size_t ahead_bytes) {
    enum { MOST_VECTORS = PANEL_VECTORS > 2 ? PANEL_VECTORS : 2 };
    const int vectors = streaming ? PANEL_VECTORS : 2;
    const size_t groups = ceil_div(w->cols, MZ_GROUP), panel_bytes = MZ_PANEL * w->row_bytes,
                 panel_scales = MZ_PANEL * w->row_scales;
    const uint8_t *codes = first_codes(w, row);
    size_t scales = first_scale(w, row), scale_end = w->scale_cols / MZ_GROUP;
    const rounded_group *x[INT_TOKENS];
    vf totals[INT_TOKENS][MOST_VECTORS];
    UNROLLED (int t = 0; t < count; t++) {
        x[t] = tokens[t];
        UNROLLED (int v = 0; v < vectors; v++) totals[t][v] = vf_set(0);
    }
    for (size_t group = 0; group < groups; group++, codes += group_bytes(format), ahead += ahead_bytes) {
        if (streaming) {
            prefetch_stream(codes, group_bytes(format), is_busy(format, count));
            prefetch(w->scales + (scales + SCALE_LEAD) * scale_bytes(w), 1);
            if (format != MZ_MXFP4 && w->zeros) prefetch(w->zeros + scales + SCALE_LEAD, 1);
        } else {
            prefetch(ahead, ahead_bytes);
        }
        vi sums[INT_TOKENS][MOST_VECTORS];
        UNROLLED (int t = 0; t < count; t++)
            UNROLLED (int v = 0; v < vectors; v++) sums[t][v] = vi_set(centred ? x[t][group].start : 0);
        UNROLLED (int quad = 0; quad < QUADS; quad++) {
            vi weights[MOST_VECTORS];
            UNROLLED (int v = 0; v < vectors; v++) {
                const uint8_t *lanes = codes + v * LANES / MZ_PANEL * panel_bytes + v * LANES % MZ_PANEL * 4;
                weights[v] = load_codes(format, lanes, quad);
                KEEP_IN_REGISTER(weights[v]);
            }
            UNROLLED (int t = 0; t < count; t++) {
                const vi inputs = vi_broadcast(x[t][group].codes + 4 * quad);
                UNROLLED (int v = 0; v < vectors; v++) {
                    vi sum = add_quad(format, quad, sums[t][v], weights[v], inputs);
                    KEEP_IN_REGISTER(sum);
                    sums[t][v] = sum;
                }
            }
        }
        UNROLLED (int v = 0; v < vectors; v++) {
            const size_t index = scales + v * LANES / MZ_PANEL * panel_scales + v * LANES % MZ_PANEL;
            const vf scale = load_scales(format, w, index), zero = load_zeros(format, w, index);
            UNROLLED (int t = 0; t < count; t++) {
                vf sum = vi_to_float(sums[t][v]);
                if (!centred) sum = vf_fma(zero, vf_set(x[t][group].minus_sum), sum);
                totals[t][v] = vf_fma(sum, scale * x[t][group].scale, totals[t][v]);
            }
        }
        if (w->scale_cols == MZ_GROUP || group + 1 == scale_end)
            scales += MZ_PANEL, scale_end += w->scale_cols / MZ_GROUP;
    }
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int v = 0; v < vectors; v++) vf_store(out + t * MZ_STRIP + v * LANES, totals[t][v]);
}

INLINE void int_strip(mz_format format, const int centred, const mz_matrix *w, size_t row, const void *const *tokens,
                      size_t count, float *out, const uint8_t *next) {
    if (count <= STREAM_TOKENS) {
        for (size_t r = 0; r < MZ_STRIP; r += MZ_PANEL) {
#define TILE(n) int_tile(format, centred, n, 1, w, row + r, tokens, out + r, NULL, 0)
            WITH_CONSTANT_COUNT(count, STREAM_TOKENS, TILE)
#undef TILE
        }
        return;
    }
    const size_t tiles = ceil_div(count, INT_TOKENS), groups = ceil_div(w->cols, MZ_GROUP);
    /* The tiles share the prefetching of the next strip, so that memory is busy for the whole of this one. */
    const size_t share = round_up(ceil_div(group_bytes(format) * 2 * LANES / MZ_PANEL, tiles), 64);
    const uint8_t *const next_end = next + MZ_STRIP * w->row_bytes;
    for (size_t r = 0; r < MZ_STRIP; r += 2 * LANES)
        for (size_t tile = 0, first = 0, end; tile < tiles; tile++, first = end) {
            end = share_start(count, tiles, tile + 1);
            const size_t ahead_bytes = next < next_end ? share : 0;
#define TILE(n)                                                                                                        \
    int_tile(format, centred, n, 0, w, row + r, tokens + first, out + first * MZ_STRIP + r, next, ahead_bytes)
            WITH_CONSTANT_COUNT(end - first, INT_TOKENS, TILE)
#undef TILE
            next += ahead_bytes * groups;
        }
}

/* The layout that our quantisers and MXFP4 have gets its own code, in which the choices are constants. */
INLINE void int_layouts(mz_format format, mz_matrix w, size_t row, const void *const *tokens, size_t count, float *out,
                        const uint8_t *next) {
    w.format = format;
    if (w.scale_cols == MZ_GROUP && (format == MZ_MXFP4 || w.scale_format == MZ_BFLOAT16) &&
        (w.zeros != NULL) == is_narrow(format)) {
        w.scale_cols = MZ_GROUP, w.scale_format = MZ_BFLOAT16;
        if (!is_narrow(format)) w.zeros = NULL;
        int_strip(format, is_centred(format, &w), &w, row, tokens, count, out, next);
    } else {
        int_strip(format, 0, &w, row, tokens, count, out, next);
    }
}

/* out[t][r] = tokens[t] . w[row + r], for r < MZ_STRIP. `next` is the strip to prefetch. */
NOINLINE void multiply_int(const mz_matrix *w, size_t row, const void *const *tokens, size_t count, float *out,
                           const uint8_t *next) {
#define STRIP(format) int_layouts(format, *w, row, tokens, count, out, next)
    WITH_PACKED_FORMAT(w->format, STRIP);
#undef STRIP
}
