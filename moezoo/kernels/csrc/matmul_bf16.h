/* A strip times tokens rounded to bfloat16, with AVX512-BF16's product of pairs.

   bfloat16 and FP8 weights lose nothing: bfloat16 holds every FP8 value, and the block scales are applied to the sums.
   Packed weights, which come this way only for AMX, and a transposed matrix are rounded with their scales. */
#pragma once
#include "matmul_float.h"

#ifdef HAS_PAIR_DOT
/* Two vectors of floats that bfloat16 holds exactly, as one vector of their upper halves. */
INLINE vi upper_halves(vf first, vf second) {
    const __m256i low = _mm512_cvtepi32_epi16((__m512i)((vu)first >> 16)),
                  high = _mm512_cvtepi32_epi16((__m512i)((vu)second >> 16));
    return (vi)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE vf round_to_bf16(vf x) { /* ties to even; a NaN must not carry into the sign */
    return vf_select(x == x, (vf)((vu)x + 0x7fff + ((vu)x >> 16 & 1)), vf_set(__builtin_nanf("")));
}

INLINE void round_group_to_bf16(const float *x, uint8_t *out) {
    vf_store(out, (vf)upper_halves(round_to_bf16(vf_load(x)), round_to_bf16(vf_load(x + LANES))));
}

/* slice[k / 2][r] = the pair w[row + r][col + k], w[row + r][col + k + 1] */
INLINE void expand_pairs(mz_format format, const mz_matrix *w, size_t row, size_t col, size_t depth, float *slice) {
    for (size_t r = 0; r < MZ_STRIP; r += LANES)
        for (size_t k = col; k < col + depth; k += MZ_GROUP) {
            vi block[LANES];
            UNROLLED (int i = 0; i < LANES; i++) {
                const uint8_t *values = float_row(w, row + r + i);
                if (format == MZ_BFLOAT16 && k + MZ_GROUP <= w->cols) block[i] = vi_load(values + 2 * k);
                else
                    block[i] = upper_halves(load_floats_upto(format, values, k, w->cols),
                                            load_floats_upto(format, values, k + LANES, w->cols));
            }
            vi_transpose(block);
            UNROLLED (int i = 0; i < LANES; i++) vf_store(slice + ((k - col) / 2 + i) * MZ_STRIP + r, (vf)block[i]);
        }
}

/* Two finite weights of each row, rounded to a pair. */
INLINE vf rounded_pair(vf first, vf second) {
    return (vf)(((vu)first + 0x8000) >> 16 | (((vu)second + 0x8000) & 0xffff0000));
}

#ifdef HAS_TILES
/* The same as expand_pairs. */
INLINE void widen_to_pairs(mz_format format, const mz_matrix *w, size_t row, size_t col, size_t depth, float *slice) {
    for (size_t r = 0; r < MZ_STRIP; r += LANES)
        for (size_t k = 0; k < depth; k += MZ_GROUP) {
            decoded_group group;
            decode_group(format, w, find_group(format, w, row + r, col + k), &group);
            UNROLLED (int quad = 0; quad < QUADS; quad++) {
                const factors f = group.spans[quad * span_count(format) / QUADS];
                const vf lowest = MZ_LAYOUTS[format].has_mins ? -f.offset : -f.offset * f.scale;
                vf values[4];
                UNROLLED (int i = 0; i < 4; i++)
                    values[i] = vf_fma(byte_in_place(group.quads[quad], i), f.scale * (1 / byte_unit(i)), lowest);
                UNROLLED (int i = 0; i < 2; i++)
                    vf_store(slice + (k / 2 + 2 * quad + i) * MZ_STRIP + r,
                             rounded_pair(values[2 * i], values[2 * i + 1]));
            }
        }
}
#endif

/* Expands as many columns as fill the slice and share `scales`, one for each row. Returns their padded count.
   If `transposed`, rows and columns are those of the transpose. */
NOINLINE size_t expand_pair_slice(const mz_matrix *w, int transposed, size_t row, size_t col, float *slice,
                                  float *scales) {
    const int fp8 = w->format == MZ_FP8 && !transposed;
    for (size_t r = 0; r < MZ_STRIP; r++)
        scales[r] = fp8 ? block_scale(block_scales(w, row + r), scale_index(w, col)) : 1;
    if (transposed) {
        const size_t depth = expand_row_groups(w, col, row, slice);
        for (size_t i = 0; i < depth / 2 * MZ_STRIP; i += LANES) {
            const float *first = slice + i + i / MZ_STRIP * MZ_STRIP;
            vf_store(slice + i, rounded_pair(vf_load(first), vf_load(first + MZ_STRIP)));
        }
        return depth;
    }
    const size_t left = fp8 ? min_size(w->cols - col, w->scale_cols - col % w->scale_cols) : w->cols - col;
    const size_t depth = round_up(min_size(2 * SLICE, left), MZ_GROUP);
    if (fp8) expand_pairs(MZ_FP8, w, row, col, depth, slice);
    if (w->format == MZ_BFLOAT16) expand_pairs(MZ_BFLOAT16, w, row, col, depth, slice);
#ifdef HAS_TILES
#define WIDEN(known, ...)                                                                                              \
    if (w->format == known) widen_to_pairs(known, w, row, col, depth, slice);
    MZ_PACKED_FORMATS(WIDEN)
#undef WIDEN
#endif
    return depth;
}

INLINE void pair_tile(const int count, const float *slice, size_t pairs, const void *const *tokens, size_t col,
                      const float *scales, float *out, const uint8_t *ahead, size_t ahead_bytes) {
    vf sums[FLOAT_TOKENS][2] = {0};
    const uint8_t *x[FLOAT_TOKENS];
    UNROLLED (int t = 0; t < count; t++) x[t] = (const uint8_t *)tokens[t] + 2 * col;
    for (size_t start = 0; start < pairs; start += FLOAT_STEPS, ahead += ahead_bytes) {
        prefetch(ahead, ahead_bytes);
        UNROLLED (int i = 0; i < FLOAT_STEPS; i++) {
            const vi low = vi_load(slice + (start + i) * MZ_STRIP),
                     high = vi_load(slice + (start + i) * MZ_STRIP + LANES);
            UNROLLED (int t = 0; t < count; t++) {
                const vi input = vi_broadcast(x[t] + 4 * (start + i));
                sums[t][0] = vf_pair_dot(sums[t][0], low, input);
                sums[t][1] = vf_pair_dot(sums[t][1], high, input);
            }
        }
    }
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int v = 0; v < 2; v++) {
            float *p = out + t * MZ_STRIP + v * LANES;
            vf_store(p, vf_fma(sums[t][v], vf_load(scales + v * LANES), col ? vf_load(p) : vf_set(0)));
        }
}

/* A group of a bfloat16 row, or the `bytes` that are left of it. */
INLINE vi load_pairs(const uint8_t *p, size_t bytes) {
    return bytes < sizeof(vi) ? vi_load_bytes(p, bytes) : vi_load(p);
}

/* `height` bfloat16 rows by `count` tokens, read in place. With each group, `pace` more bytes from `ahead` are
   prefetched. A tile of one row reads the strip as one stream, and instead prefetches just ahead of itself. */
INLINE void pair_dot_tile(const int height, const int count, const mz_matrix *w, size_t row, const void *const *tokens,
                          float *out, const uint8_t *ahead, size_t pace) {
    vf sums[DOT_TOKENS][4] = {0};
    const uint8_t *rows[4];
    UNROLLED (int r = 0; r < height; r++) rows[r] = float_row(w, row + r);
    const size_t bytes = 2 * w->cols;
    size_t i = 0;
#define STEP(left)                                                                                                     \
    vi weights[4];                                                                                                     \
    UNROLLED (int r = 0; r < height; r++) weights[r] = load_pairs(rows[r] + i, left);                                  \
    UNROLLED (int t = 0; t < count; t++) {                                                                             \
        const vi input = vi_load((const uint8_t *)tokens[t] + i);                                                      \
        UNROLLED (int r = 0; r < height; r++) sums[t][r] = vf_pair_dot(sums[t][r], weights[r], input);                 \
    }
    for (; i + sizeof(vi) <= bytes; i += sizeof(vi), ahead += pace) {
        if (height == 1) prefetch_stream(rows[0] + i, sizeof(vi), 1);
        else prefetch(ahead, pace);
        STEP(sizeof(vi))
    }
    if (i < bytes) {
        STEP(bytes - i)
    }
#undef STEP
    UNROLLED (int t = 0; t < count; t++) {
        if (height == 1) out[t * MZ_STRIP] = vf_sum(sums[t][0]);
        else vf_sum4(out + t * MZ_STRIP, sums[t]);
    }
}

/* Every count sums in one order, so a token gets the same bits in any pass. */
NOINLINE void pair_dot_strip(const mz_matrix *w, size_t row, const void *const *tokens, size_t count, float *out,
                             const uint8_t *next) {
    if (count <= DOT_TOKENS && w->cols >= LONG_ROW) {
#define TILE(n)                                                                                                        \
    for (size_t r = 0; r < MZ_STRIP; r++) pair_dot_tile(1, n, w, row + r, tokens, out + r, NULL, 0)
        WITH_CONSTANT_COUNT(count, DOT_TOKENS, TILE)
#undef TILE
        return;
    }
    const size_t tiles = ceil_div(count, DOT_TOKENS), pace = ceil_div(4 * sizeof(vi), tiles);
    for (size_t tile = 0, first = 0, end; tile < tiles; tile++, first = end) {
        end = share_start(count, tiles, tile + 1);
#define TILE(n)                                                                                                        \
    for (size_t r = 0; r < MZ_STRIP; r += 4, next += w->cols / MZ_GROUP * pace)                                        \
    pair_dot_tile(4, n, w, row + r, tokens + first, out + first * MZ_STRIP + r, next, pace)
        WITH_CONSTANT_COUNT(end - first, DOT_TOKENS, TILE)
#undef TILE
    }
}

/* out[t][r] = tokens[t] . w[row + r], for r < MZ_STRIP. `next` is the strip to prefetch. */
NOINLINE void multiply_pair_slices(const mz_matrix *w, int transposed, size_t row, const void *const *tokens,
                                   size_t count, float *out, float *slice, const uint8_t *next) {
    const size_t tiles = ceil_div(count, FLOAT_TOKENS), col_bytes = transposed ? 0 : column_bytes(w);
    for (size_t col = 0, depth; col < input_count(w, transposed); col += depth) {
        float scales[MZ_STRIP];
        depth = expand_pair_slice(w, transposed, row, col, slice, scales);
        const size_t rounds = depth / 2 / FLOAT_STEPS;
        const size_t share = round_up(ceil_div(2 * FLOAT_STEPS * col_bytes, tiles), 64);
        for (size_t tile = 0, first = 0, end, done = 0; tile < tiles; tile++, first = end, done += share * rounds) {
            end = share_start(count, tiles, tile + 1);
#define TILE(n)                                                                                                        \
    pair_tile(n, slice, depth / 2, tokens + first, col, scales, out + first * MZ_STRIP, next + col * col_bytes + done, \
              done < depth * col_bytes ? share : 0)
            WITH_CONSTANT_COUNT(end - first, FLOAT_TOKENS, TILE)
#undef TILE
        }
    }
}
#endif
