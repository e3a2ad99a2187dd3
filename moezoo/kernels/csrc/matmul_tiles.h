/* A strip times rounded tokens on AMX: bfloat16 tiles for bfloat16 and FP8, and int8 tiles for packed formats.
   Tokens are the left tiles, and a slice of the strip, in a thread's scratch, is the right ones. */
#pragma once
#include "matmul_bf16.h"
#include "matmul_widened.h"
#include "tiles.h"

#ifdef HAS_TILES
enum { TILE_COLS = 2 * SLICE }; /* of a slice, which stays in L1 */

/* A group of a token, as one row of a tile: 32 bfloat16 values, or this. Adding MIDDLE_CODE makes the codes unsigned,
   like the weights'. That is free, and is the only int8 product that Bochs 3.0 computes as the hardware does. */
typedef struct {
    _Alignas(TILE_ROW_BYTES) uint8_t codes[MZ_GROUP];
    float scale;
    float minus_sums[3]; /* of the whole group, and of each half */
} lined_group;

/* Copies scattered tokens to [tile][group][TILE_ROWS]. The last token is repeated to fill its tile. */
static void line_up(const void *const *tokens, size_t count, size_t groups, int is_int8, lined_group *lined) {
    for (size_t t = 0; t < round_up(count, TILE_ROWS); t++) {
        const void *token = tokens[min_size(t, count - 1)];
        lined_group *out = lined + t / TILE_ROWS * groups * TILE_ROWS + t % TILE_ROWS;
        for (size_t group = 0; group < groups; group++, out += TILE_ROWS) {
            if (!is_int8) {
                vf_store(out, vf_load((const uint8_t *)token + group * TILE_ROW_BYTES));
                continue;
            }
            const rounded_group *x = (const rounded_group *)token + group;
            _mm256_storeu_si256((void *)out->codes,
                                _mm256_loadu_si256((const void *)x->codes) ^ _mm256_set1_epi8(-128));
            out->scale = x->scale;
            out->minus_sums[0] = x->minus_sum;
            out->minus_sums[1] = x->minus_first_half;
            out->minus_sums[2] = x->minus_sum - x->minus_first_half;
        }
    }
}

/* out[t][r] = lined[t] . w[row + r], for r < MZ_STRIP. `next` is the strip to prefetch. */
NOINLINE void multiply_bf16_tiles(const mz_matrix *w, size_t row, const lined_group *lined, size_t count, float *out,
                                  float *slice, const uint8_t *next) {
    const size_t groups = ceil_div(w->cols, MZ_GROUP), squares = ceil_div(count, SQUARE);
    const tile_pair weights = {slice, MZ_STRIP * sizeof(float), TILE_ROW_BYTES, 2 * TILE_BYTES};
    open_tiles(TILE_ROW_BYTES);
    for (size_t col = 0, depth; col < w->cols; col += depth) {
        float scales[MZ_STRIP];
        depth = expand_pair_slice(w, row, col, slice, scales);
        const size_t share = depth * MZ_STRIP * float_bytes(w->format) / squares;
        for (size_t first = 0; first < count; first += SQUARE, next += share) {
            const lined_group *x = lined + first * groups + col / MZ_GROUP * TILE_ROWS;
            _Alignas(64) float sums[SQUARE][SQUARE];
            prefetch(next, share);
            multiply_square((tile_pair){x, TILE_ROW_BYTES, groups * TILE_BYTES, TILE_BYTES}, weights, depth / MZ_GROUP,
                            count - first > TILE_ROWS, sums);
            for (size_t t = 0; t < min_size(SQUARE, count - first); t++)
                UNROLLED (int r = 0; r < MZ_STRIP; r += LANES) {
                    float *p = out + (first + t) * MZ_STRIP + r;
                    vf_store(p, vf_fma(vf_load(&sums[t][r]), vf_load(scales + r), col ? vf_load(p) : vf_set(0)));
                }
        }
    }
    close_tiles();
}

/* A group of a panel in any packed format, with weight = (code - offset) * scale or, in a format with
   minimums, code * scale - offset. */
typedef struct {
    vi quads[QUADS];
    struct {
        vi start; /* of the sums: it cancels the MIDDLE_CODE in each input */
        vf scale, offset;
    } spans[2];
} tile_group;

_Static_assert(TILE_COLS / MZ_GROUP * sizeof(tile_group) <= WIDENED_BYTES, "a slice must fit the scratch");

INLINE void unpack_panel(mz_format format, const mz_matrix *w, size_t row, size_t col, size_t groups, tile_group *out) {
    for (size_t index = 0; index < groups; index++, out++) {
        decoded_group group;
        decode_group(format, w, find_group(format, w, row, col + index * MZ_GROUP), &group);
        UNROLLED (int span = 0; span < span_count(format); span++) {
            const factors f = group.spans[span];
            vi start = vi_set(0);
            UNROLLED (int i = 0; i < QUADS / span_count(format); i++) {
                const int quad = span * QUADS / 2 + i;
                out->quads[quad] = group.quads[quad];
                start = vi_byte_dot(start, group.quads[quad], vi_set((int32_t)0x80808080));
            }
            out->spans[span].start = start;
            out->spans[span].scale = f.scale;
            out->spans[span].offset = f.offset;
        }
    }
}

NOINLINE void unpack_for_tiles(const mz_matrix *w, size_t row, size_t col, size_t groups, tile_group *out) {
#define UNPACK(known, ...)                                                                                             \
    if (w->format == known) unpack_panel(known, w, row, col, groups, out);
    MZ_PACKED_FORMATS(UNPACK)
#undef UNPACK
}

/* Tile registers are not renamed, so spans take turns between two sets. */
INLINE void multiply_span(const int spans, size_t index, const tile_group *weights, const lined_group *x, vi *sums) {
    const size_t group = index / spans, span = index % spans;
#define PRODUCT(total, left, right)                                                                                    \
    TILE_LOAD(total, &weights[group].spans[span].start, 0);                                                            \
    TILE_LOAD(left, x[group * TILE_ROWS].codes + span * MZ_GROUP / 2, TILE_ROW_BYTES);                                 \
    TILE_LOAD(right, weights[group].quads + span * QUADS / 2, TILE_ROW_BYTES);                                         \
    TILE_PRODUCT(tdpbuud, total, left, right);                                                                         \
    TILE_STORE(total, sums, TILE_ROW_BYTES)
    if (index % 2) {
        PRODUCT(1, 5, 7);
    } else {
        PRODUCT(0, 4, 6);
    }
#undef PRODUCT
}

/* One tile of tokens by a slice of a panel. The vectors scale a span's sums while the tiles work on the next.
   With each span, `pace` more bytes from `ahead` are prefetched. */
INLINE void int8_tile(const int spans, const int has_mins, const tile_group *weights, const lined_group *x,
                      size_t groups, size_t count, int resume, float *out, const uint8_t *ahead, size_t pace) {
    vi sums[2][TILE_ROWS];
    vf totals[TILE_ROWS];
    UNROLLED (size_t t = 0; t < TILE_ROWS; t++)
        totals[t] = resume && t < count ? vf_load(out + t * MZ_STRIP) : vf_set(0);
    multiply_span(spans, 0, weights, x, sums[0]);
    for (size_t index = 0; index < groups * spans; index++, ahead += pace) {
        const size_t group = index / spans, span = index % spans;
        if (index + 1 < groups * spans) multiply_span(spans, index + 1, weights, x, sums[(index + 1) % 2]);
        prefetch(ahead, pace);
        const vf scale = weights[group].spans[span].scale, offset = weights[group].spans[span].offset;
        UNROLLED (int t = 0; t < TILE_ROWS; t++) {
            const lined_group *token = x + group * TILE_ROWS + t;
            const vf minus_sum = vf_set(token->minus_sums[spans - 1 + span]);
            const vf dot = vi_to_float(sums[index % 2][t]);
            /* A zero point cancels exactly only before the scale. */
            const vf sum = has_mins ? vf_fma(offset, minus_sum, dot * scale) : vf_fma(offset, minus_sum, dot) * scale;
            totals[t] = vf_fma(sum, vf_set(token->scale), totals[t]);
        }
    }
    UNROLLED (size_t t = 0; t < TILE_ROWS; t++)
        if (t < count) vf_store(out + t * MZ_STRIP, totals[t]);
}

/* The same as multiply_bf16_tiles, for a packed format. */
NOINLINE void multiply_int8_tiles(const mz_matrix *w, size_t row, const lined_group *lined, size_t count, float *out,
                                  tile_group *slice, const uint8_t *next) {
    const size_t groups = ceil_div(w->cols, MZ_GROUP);
    const int spans = span_count(w->format);
    const size_t pace = ceil_div(group_bytes(w->format), ceil_div(count, TILE_ROWS) * spans);
    open_tiles(MZ_GROUP / spans);
    for (size_t r = 0; r < MZ_STRIP; r += MZ_PANEL)
        for (size_t group = 0; group < groups; group += TILE_COLS / MZ_GROUP) {
            const size_t depth = min_size(TILE_COLS / MZ_GROUP, groups - group);
            unpack_for_tiles(w, row + r, group * MZ_GROUP, depth, slice);
            for (size_t first = 0; first < count; first += TILE_ROWS, next += depth * spans * pace) {
                const lined_group *x = lined + first * groups + group * TILE_ROWS;
                float *own = out + first * MZ_STRIP + r;
                UNROLLED (int known = 1; known <= 2; known++)
                    UNROLLED (int has_mins = 0; has_mins <= 1; has_mins++)
                        if (spans == known && has_mins == MZ_LAYOUTS[w->format].has_mins)
                            int8_tile(known, has_mins, slice, x, depth, count - first, group > 0, own, next, pace);
            }
        }
    close_tiles();
}
#endif
