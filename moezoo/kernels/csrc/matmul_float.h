/* A strip of any format times float32 tokens: the exact form.

   With many tokens, a slice of the strip is expanded once to float32 with a row in each lane, and every token
   reuses it from L1. With few, plain float rows are read in place as dot products. */
#pragma once
#include "expand.h"

enum {
    ROW_TOKENS = 2,    /* up to here long rows are read one at a time */
    ROW_STEP = 64,     /* columns: two cache lines or more */
    LONG_ROW = 512,    /* columns, enough to pay for a horizontal sum */
    ROW_INPUTS = 2048, /* floats, which each row rereads; with twice as many, four rows at a time win on Zen 4 */
    DOT_LIMIT = 16,    /* tokens up to which dot products are about as fast as transposing the strip */
    ROUTER_ROWS = 512, /* so small a float32 matrix always takes dot products, and so gives the same bits */
    FLOAT_STEPS = 4,   /* between prefetches */
};

/* Step k + i. With NEON, one load of a token serves four steps; tokens are padded, so it may pass `depth`. */
INLINE void float_step(const int count, vf sums[][2], const float *slice, const float *const *x, size_t k, int i) {
    const vf low = vf_load(slice + (k + i) * MZ_STRIP), high = vf_load(slice + (k + i) * MZ_STRIP + LANES);
    UNROLLED (int t = 0; t < count; t++) {
#ifdef HAS_LANE_DOT
        const vf input = vf_set(vf_load(x[t] + k)[i]);
#else
        const vf input = vf_set(x[t][k + i]);
#endif
        sums[t][0] = vf_fma(low, input, sums[t][0]);
        sums[t][1] = vf_fma(high, input, sums[t][1]);
    }
}

/* 2 * LANES rows by `count` tokens. Every few steps `ahead_bytes` more from `ahead` are prefetched. */
INLINE void float_tile(const int count, const float *slice, size_t depth, const void *const *tokens, size_t col,
                       int resume, float *out, size_t out_stride, const uint8_t *ahead, size_t ahead_bytes) {
    vf sums[FLOAT_TOKENS][2];
    const float *x[FLOAT_TOKENS];
    UNROLLED (int t = 0; t < count; t++) {
        x[t] = (const float *)tokens[t] + col;
        sums[t][0] = sums[t][1] = vf_set(0);
    }
    size_t k = 0;
    for (; k + FLOAT_STEPS <= depth; k += FLOAT_STEPS, ahead += ahead_bytes) {
        prefetch(ahead, ahead_bytes);
        UNROLLED (int i = 0; i < FLOAT_STEPS; i++) float_step(count, sums, slice, x, k, i);
    }
    for (int i = 0; k + i < depth; i++) float_step(count, sums, slice, x, k, i);
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int v = 0; v < 2; v++) {
            float *p = out + t * out_stride + v * LANES;
            vf_store(p, resume ? sums[t][v] + vf_load(p) : sums[t][v]);
        }
}

/* out[t][r] (+)= the sum over k < depth of slice[k][r] * tokens[t][col + k].
   Meanwhile the `ahead_bytes` at `ahead` are prefetched, evenly: a burst would stall the arithmetic. */
NOINLINE void multiply_slice(const float *slice, size_t depth, const void *const *tokens, size_t count, size_t col,
                             int resume, float *out, size_t out_stride, const uint8_t *ahead, size_t ahead_bytes) {
    const uint32_t tiles = ceil_div(count, FLOAT_TOKENS), rounds = max_size(1, depth / FLOAT_STEPS);
    const size_t share = round_up((uint32_t)ahead_bytes / (tiles * rounds * (MZ_STRIP / 2 / LANES)), 64);
    for (uint32_t tile = 0, first = 0, end, done = 0; tile < tiles; tile++, first = end) {
        end = (uint32_t)count * (tile + 1) / tiles;
        for (size_t row = 0; row < MZ_STRIP; row += 2 * LANES, done += share * rounds) {
#define TILE(n)                                                                                                        \
    float_tile(n, slice + row, depth, tokens + first, col, resume, out + first * out_stride + row, out_stride,         \
               ahead + done, done < ahead_bytes ? share : 0)
            WITH_CONSTANT_COUNT(end - first, FLOAT_TOKENS, TILE)
#undef TILE
        }
    }
}

INLINE void dot_step(const int count, vf sums[][4], const vf weights[4], const void *const *tokens, size_t col) {
    UNROLLED (int t = 0; t < count; t++) {
        const vf input = vf_load((const float *)tokens[t] + col);
        UNROLLED (int r = 0; r < 4; r++) sums[t][r] = vf_fma(weights[r], input, sums[t][r]);
    }
}

/* Four rows by `count` tokens. With each vector of columns, the prefetching from `ahead` moves on `pace` bytes. */
INLINE void dot_tile(mz_format format, const int count, const mz_matrix *w, size_t row, const void *const *tokens,
                     float *out, size_t out_stride, const uint8_t *ahead, size_t pace) {
    vf sums[DOT_TOKENS][4], weights[4];
    const uint8_t *rows[4];
    UNROLLED (int r = 0; r < 4; r++) {
        rows[r] = float_row(w, row + r);
        UNROLLED (int t = 0; t < count; t++) sums[t][r] = vf_set(0);
    }
    const size_t cols = w->cols, step_bytes = 4 * LANES * float_bytes(format);
    const float *scales[4];
    if (format == MZ_FP8)
        UNROLLED (int r = 0; r < 4; r++) scales[r] = block_scales(w, row + r);
    for (size_t col = 0, block = 0; col < cols; block++) {
        const size_t end = format == MZ_FP8 ? min_size(cols, col + w->scale_cols) : cols;
        float scale[4];
        UNROLLED (int r = 0; r < 4; r++) scale[r] = format == MZ_FP8 ? block_scale(scales[r], block) : 1;
        if (format == MZ_FP8 && count == 1) { /* decoding FP8 is the bottleneck here, so each block is scaled once */
            vf partial[1][4] = {0};
            for (; col + 2 * LANES <= end; col += 2 * LANES, ahead += 2 * step_bytes) {
                UNROLLED (size_t i = 0; i < 2 * step_bytes; i += 64) __builtin_prefetch(ahead + i, 0, 2);
                vi halves[4];
                UNROLLED (int r = 0; r < 4; r++) halves[r] = vi_fp8_as_f16(rows[r] + col);
                __asm__("" : "+m"(halves)); /* converting from memory needs no shuffle */
                UNROLLED (int i = 0; i < 2; i++) {
                    UNROLLED (int r = 0; r < 4; r++)
                        weights[r] = vf_load_f16((const uint8_t *)&halves[r] + i * 2 * LANES);
                    dot_step(1, partial, weights, tokens, col + i * LANES);
                }
            }
            UNROLLED (int r = 0; r < 4; r++) sums[0][r] = vf_fma(partial[0][r], vf_set(scale[r]), sums[0][r]);
        }
        for (; col + LANES <= end; col += LANES, ahead += pace) {
            UNROLLED (size_t i = 0; i < step_bytes; i += 64) __builtin_prefetch(ahead + i, 0, 2);
            UNROLLED (int r = 0; r < 4; r++) weights[r] = load_floats(format, rows[r], col) * scale[r];
            dot_step(count, sums, weights, tokens, col);
        }
        if (col < end) {
            UNROLLED (int r = 0; r < 4; r++) weights[r] = load_floats_upto(format, rows[r], col, end) * scale[r];
            dot_step(count, sums, weights, tokens, col);
            col = end;
        }
    }
    UNROLLED (int t = 0; t < count; t++) vf_sum4(out + t * out_stride, sums[t]);
}

/* One row by `count` tokens, so that the strip is read as one stream. The sums are those of dot_tile. */
INLINE void row_tile(mz_format format, const int count, const uint8_t *row, size_t cols, const void *const *tokens,
                     float *out, size_t out_stride) {
    vf sums[ROW_TOKENS] = {0};
    size_t col = 0;
    for (; col + ROW_STEP <= cols; col += ROW_STEP) {
        prefetch_stream(row + col * float_bytes(format), ROW_STEP * float_bytes(format), count > 1);
        UNROLLED (int i = 0; i < ROW_STEP; i += LANES) {
            const vf weights = load_floats(format, row, col + i);
            UNROLLED (int t = 0; t < count; t++)
                sums[t] = vf_fma(weights, vf_load((const float *)tokens[t] + col + i), sums[t]);
        }
    }
    for (; col < cols; col += LANES) {
        const vf weights = load_floats_upto(format, row, col, cols);
        UNROLLED (int t = 0; t < count; t++)
            sums[t] = vf_fma(weights, vf_load((const float *)tokens[t] + col), sums[t]);
    }
    UNROLLED (int t = 0; t < count; t++) out[t * out_stride] = vf_sum(sums[t]);
}

INLINE void dot_strip(mz_format format, const mz_matrix *w, size_t row, const void *const *tokens, size_t count,
                      float *out, size_t out_stride, const uint8_t *next) {
    /* With narrower vectors, one sum for a row would wait on its own additions. */
    if (LANES == 16 && format != MZ_FP8 && count <= ROW_TOKENS && w->cols >= LONG_ROW &&
        count * w->cols <= ROW_INPUTS) {
#define TILE(n)                                                                                                        \
    for (size_t r = 0; r < MZ_STRIP; r++)                                                                              \
    row_tile(format, n, float_row(w, row + r), w->cols, tokens, out + r, out_stride)
        WITH_CONSTANT_COUNT(count, ROW_TOKENS, TILE)
#undef TILE
        return;
    }
    /* The tiles share the prefetching of the next strip, so that memory is busy for the whole of this one. */
    const size_t tiles = ceil_div(count, DOT_TOKENS);
    const size_t pace = quotient(4 * LANES * float_bytes(format) + tiles - 1, tiles);
    const size_t share = ceil_div(w->cols, LANES) * pace;
    for (size_t tile = 0, first = 0, end; tile < tiles; tile++, first = end) {
        end = share_start(count, tiles, tile + 1);
#define TILE(n)                                                                                                        \
    for (size_t r = 0; r < MZ_STRIP; r += 4, next += tiles == 1 ? 4 * w->row_bytes : share)                            \
    dot_tile(format, n, w, row + r, tokens + first, out + first * out_stride + r, out_stride, next, pace)
        WITH_CONSTANT_COUNT(end - first, DOT_TOKENS, TILE)
#undef TILE
    }
}

/* out[t][r] = tokens[t] . w[row + r], for r < MZ_STRIP. Tokens are zero-padded to whole groups.
   `slice` is scratch for SLICE x MZ_STRIP floats, and `next` is the strip to prefetch. */
NOINLINE void multiply_float(const mz_matrix *w, size_t row, const void *const *tokens, size_t count, float *out,
                             size_t out_stride, float *slice, const uint8_t *next) {
    if (!is_packed(w->format) && (count <= DOT_LIMIT || (w->format == MZ_FLOAT32 && w->rows <= ROUTER_ROWS))) {
#define DOTS(format) dot_strip(format, w, row, tokens, count, out, out_stride, next)
        WITH_PLAIN_FORMAT(w->format, DOTS);
#undef DOTS
        return;
    }
    const size_t col_bytes = column_bytes(w);
    for (size_t col = 0; col < w->cols; col += SLICE) {
        const size_t depth = min_size(SLICE, w->cols - col);
        expand_columns(w, row, col, depth, slice);
        multiply_slice(slice, depth, tokens, count, col, col > 0, out, out_stride, next + col * col_bytes,
                       depth * col_bytes);
    }
}
