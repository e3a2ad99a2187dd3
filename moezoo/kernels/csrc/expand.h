/* Expanding part of a matrix of any format into a slice: float32 [depth][MZ_STRIP], which stays in cache. */
#pragma once
#include "codebooks.h"

enum { SLICE = 256 }; /* the greatest depth. It fills L1, yet on Skylake is up to 10% faster than 128 */

INLINE void expand_plain(mz_format format, const mz_matrix *w, size_t row, size_t col, size_t depth, float *slice) {
    for (size_t r = 0; r < MZ_STRIP; r += LANES) {
        const uint8_t *first = float_row(w, row + r);
        const size_t step = w->row_bytes;
        const int whole = row + r + LANES <= w->rows;
        const float *scales[LANES];
        if (format == MZ_FP8)
            UNROLLED (int i = 0; i < LANES; i++) scales[i] = block_scales(w, row + r + i);
        vi block[LANES];
        size_t k = 0;
        if (format == MZ_BFLOAT16 && whole) /* two values a lane: half the shuffles */
            for (; k + 2 * LANES <= depth; k += 2 * LANES) {
                UNROLLED (int i = 0; i < LANES; i++) block[i] = vi_load(first + i * step + (col + k) * 2);
                vi_transpose(block);
                UNROLLED (int i = 0; i < LANES; i++) {
                    vf_store(slice + (k + 2 * i) * MZ_STRIP + r, (vf)((vu)block[i] << 16));
                    vf_store(slice + (k + 2 * i + 1) * MZ_STRIP + r, (vf)((vu)block[i] & 0xffff0000));
                }
            }
        for (; k < depth; k += LANES) {
            if (whole && k + LANES <= depth) {
                UNROLLED (int i = 0; i < LANES; i++) block[i] = (vi)load_floats(format, first + i * step, col + k);
            } else {
                UNROLLED (int i = 0; i < LANES; i++)
                    block[i] = (vi)load_floats_upto(format, float_row(w, row + r + i), col + k, w->cols);
            }
            if (format == MZ_FP8) {
                const size_t index = scale_index(w, col + k);
                UNROLLED (int i = 0; i < LANES; i++) block[i] = (vi)((vf)block[i] * block_scale(scales[i], index));
            }
            vi_transpose(block);
            UNROLLED (int i = 0; i < LANES; i++) vf_store(slice + (k + i) * MZ_STRIP + r, (vf)block[i]);
        }
    }
}

/* A lane's byte, times byte_unit. It is masked where it lies, which saves a shift; but the top one would be signed. */
INLINE float byte_unit(int byte) { return byte == 3 ? 1 : 1 << 8 * byte; }
INLINE vf byte_in_place(vi bytes, int byte) {
    return vi_to_float((vi)(byte == 3 ? (vu)bytes >> 24 : (vu)bytes & 0xffu << 8 * byte));
}

INLINE void expand_packed(mz_format format, const mz_matrix *w, size_t row, size_t col, size_t depth, float *slice) {
    for (size_t r = 0; r < MZ_STRIP; r += LANES)
        for (size_t k = 0; k < depth; k += MZ_GROUP) {
            decoded_group group;
            decode_group(format, w, find_group(format, w, row + r, col + k), &group);
            UNROLLED (int quad = 0; quad < QUADS; quad++) {
                const factors f = group.spans[quad * span_count(format) / QUADS];
                UNROLLED (int i = 0; i < 4; i++) {
                    const vf code = vi_to_float(group.quads[quad] >> 8 * i & 0xff);
                    vf_store(slice + (k + 4 * quad + i) * MZ_STRIP + r,
                             MZ_LAYOUTS[format].has_mins ? code * f.scale - f.offset : (code - f.offset) * f.scale);
                }
            }
        }
}

/* slice[k][r] = w[row + r][col + k], for products with the matrix. */
NOINLINE void expand_columns(const mz_matrix *w, size_t row, size_t col, size_t depth, float *slice) {
#define PACKED(known, ...)                                                                                             \
    case known: expand_packed(known, w, row, col, depth, slice); break;
#define PLAIN(format) expand_plain(format, w, row, col, depth, slice)
    switch (w->format) {
        MZ_PACKED_FORMATS(PACKED)
    default: WITH_PLAIN_FORMAT(w->format, PLAIN);
    }
#undef PACKED
#undef PLAIN
}

INLINE void widen_rows(mz_format format, const mz_matrix *matrix, size_t row, size_t col, size_t depth, float *slice) {
    const mz_matrix w = *matrix;
    for (size_t k = 0; k < depth; k++)
        UNROLLED (int c = 0; c < MZ_STRIP; c += LANES) {
            vf values = load_floats_upto(format, w.data + (row + k) * w.row_bytes, col + c, w.cols);
            if (format == MZ_FP8) values *= block_scale(block_scales(&w, row + k), scale_index(&w, col));
            vf_store(slice + k * MZ_STRIP + c, values);
        }
}

/* slice[k][c] = w[row + k][col + c], for products with the transpose. `col` starts a group; `row` may be any. */
NOINLINE void expand_rows(const mz_matrix *w, size_t row, size_t col, size_t depth, float *slice) {
    if (!is_packed(w->format)) {
#define WIDEN(format) widen_rows(format, w, row, col, depth, slice)
        WITH_PLAIN_FORMAT(w->format, WIDEN);
#undef WIDEN
        return;
    }
    _Alignas(64) float square[MZ_GROUP * MZ_STRIP];
    for (size_t strip = row / MZ_STRIP * MZ_STRIP; strip < row + depth; strip += MZ_STRIP) {
        expand_columns(w, strip, col, MZ_GROUP, square);
        for (size_t r = 0; r < MZ_STRIP; r += LANES)
            for (size_t c = 0; c < MZ_GROUP; c += LANES) {
                vi block[LANES];
                UNROLLED (int i = 0; i < LANES; i++) block[i] = vi_load(square + (c + i) * MZ_STRIP + r);
                vi_transpose(block);
                UNROLLED (int i = 0; i < LANES; i++) {
                    const size_t k = strip + r + i - row; /* wraps around for the rows before `row` */
                    if (k < depth) vf_store(slice + k * MZ_STRIP + c, (vf)block[i]);
                }
            }
    }
}

/* The same for as many rows as fill a slice, and zeros to the end of a group. Returns their padded count. */
INLINE size_t expand_row_groups(const mz_matrix *w, size_t row, size_t col, float *slice) {
    const size_t depth = min_size(SLICE, w->rows - row), padded = round_up(depth, MZ_GROUP);
    expand_rows(w, row, col, depth, slice);
    for (size_t i = depth * MZ_STRIP; i < padded * MZ_STRIP; i += LANES) vf_store(slice + i, vf_set(0));
    return padded;
}
