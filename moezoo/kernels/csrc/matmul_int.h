/* A strip of a packed format times tokens rounded to 8 bits. Each lane is one output row. */
#pragma once
#include "formats.h"

typedef struct {
    int8_t codes[MZ_GROUP];
    float scale;
    float minus_sum; /* of the codes: times a row's zero, it makes the unsigned weights signed */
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
}

/* Integer addition is associative, so GCC would put off the additions and spill every product. */
#ifdef __x86_64__
#define IN_REGISTER(v) "+v"(v)
#define KEEP_IN_REGISTER(v) __asm__("" : IN_REGISTER(v))
#else
#define IN_REGISTER(v) "+m"(v)
#define KEEP_IN_REGISTER(v) (void)0
#endif

/* One group's integer sum. Eight pairs of 4-bit products fit in 16 bits (8 * 128 * 24), so they widen only once. */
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
    STREAM_TOKENS = 2,                    /* up to here a product is bound by memory */
    STREAM_VECTORS = LANES == 16 ? 2 : 4, /* of rows: both panels of a strip, so that there are two streams */
    STREAM_LEAD = 2048,                   /* bytes; on Skylake 7% faster than a whole strip ahead, into L2 */
};

/* `vectors` * LANES rows by `count` tokens. With each group, `ahead_bytes` more of `next` are prefetched.
   A `streaming` tile instead prefetches just ahead of itself, and runs on into the same rows of `next`. */
INLINE void int_tile(mz_format format, const int count, const int streaming, const mz_matrix *w, size_t row,
                     const void *const *tokens, float *out, strip_place next, size_t ahead_bytes) {
    const int vectors = streaming ? STREAM_VECTORS : 2;
    const size_t groups = ceil_div(w->cols, MZ_GROUP), panel_bytes = MZ_PANEL * w->row_bytes,
                 panel_scales = MZ_PANEL * w->row_scales, lead = min_size(STREAM_LEAD, panel_bytes);
    const uint8_t *codes = first_codes(w, row), *const end = codes + panel_bytes;
    size_t scales = first_scale(w, row), scale_end = w->scale_cols / MZ_GROUP;
    const rounded_group *x[INT_TOKENS];
    vf totals[INT_TOKENS][STREAM_VECTORS];
    UNROLLED (int t = 0; t < count; t++) {
        x[t] = tokens[t];
        UNROLLED (int v = 0; v < vectors; v++) totals[t][v] = vf_set(0);
    }
    for (size_t group = 0; group < groups; group++, codes += group_bytes(format), next.data += ahead_bytes) {
        const uint8_t *soon = codes + lead < end ? codes + lead : next.data + (codes + lead - end);
        if (!streaming) prefetch(next.data, ahead_bytes);
        vi sums[INT_TOKENS][STREAM_VECTORS] = {0};
        UNROLLED (int quad = 0; quad < QUADS; quad++) {
            if (streaming && (format == MZ_INT8 || quad % 2 == 0))
                UNROLLED (int panel = 0; panel < vectors * LANES / MZ_PANEL; panel++)
                    __builtin_prefetch(soon + panel * panel_bytes + quad * group_bytes(format) / QUADS);
            vi weights[STREAM_VECTORS];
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
                const vf sum = vf_fma(zero, vf_set(x[t][group].minus_sum), vi_to_float(sums[t][v]));
                totals[t][v] = vf_fma(sum, scale * x[t][group].scale, totals[t][v]);
            }
        }
        if (group + 1 < scale_end) continue;
        scales += MZ_PANEL, scale_end += w->scale_cols / MZ_GROUP;
        if (streaming) {
            prefetch(next.scales, 1), next.scales += MZ_STRIP * scale_bytes(w);
            if (format != MZ_MXFP4 && next.zeros) prefetch(next.zeros, 1), next.zeros += MZ_STRIP;
        }
    }
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int v = 0; v < vectors; v++) vf_store(out + t * MZ_STRIP + v * LANES, totals[t][v]);
}

INLINE void int_strip(mz_format format, const mz_matrix *w, size_t row, const void *const *tokens, size_t count,
                      float *out, strip_place next) {
    if (count <= STREAM_TOKENS) {
        for (size_t r = 0; r < MZ_STRIP; r += STREAM_VECTORS * LANES) {
#define TILE(n) int_tile(format, n, 1, w, row + r, tokens, out + r, next, 0)
            WITH_CONSTANT_COUNT(count, STREAM_TOKENS, TILE)
#undef TILE
            next.data += STREAM_VECTORS * LANES * w->row_bytes;
        }
        return;
    }
    const size_t tiles = ceil_div(count, INT_TOKENS), groups = ceil_div(w->cols, MZ_GROUP);
    /* The tiles share the prefetching of the next strip, so that memory is busy for the whole of this one. */
    const size_t share = round_up(ceil_div(group_bytes(format) * 2 * LANES / MZ_PANEL, tiles), 64);
    const uint8_t *const next_end = next.data + MZ_STRIP * w->row_bytes;
    for (size_t r = 0; r < MZ_STRIP; r += 2 * LANES)
        for (size_t tile = 0, first = 0, end; tile < tiles; tile++, first = end) {
            end = share_start(count, tiles, tile + 1);
            const size_t ahead_bytes = next.data < next_end ? share : 0;
#define TILE(n) int_tile(format, n, 0, w, row + r, tokens + first, out + first * MZ_STRIP + r, next, ahead_bytes)
            WITH_CONSTANT_COUNT(end - first, INT_TOKENS, TILE)
#undef TILE
            next.data += ahead_bytes * groups;
        }
}

/* out[t][r] = tokens[t] . w[row + r], for r < MZ_STRIP. `next` is the strip to prefetch. */
NOINLINE void multiply_int(const mz_matrix *w, size_t row, const void *const *tokens, size_t count, float *out,
                           strip_place next) {
#define STRIP(format) int_strip(format, w, row, tokens, count, out, next)
    WITH_PACKED_FORMAT(w->format, STRIP);
#undef STRIP
}
