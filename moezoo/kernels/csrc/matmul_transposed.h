/* Float32 tokens times a group of columns of a matrix, as when latent attention absorbs its keys' projection. */
#pragma once
#include "matmul.h"

enum { COLUMN_TOKENS = 2 }; /* up to here packed codes are read in place, once for each token */

/* A transposed product walks down the rows, which no CPU foresees. So each of a head's tasks fetches its part of the
   `count` rows from `row` on, for the next head. */
INLINE void prefetch_part(const mz_matrix *w, size_t row, size_t count, size_t part, size_t parts) {
    const strip_place place = find_strip(w, 0, row / MZ_PANEL * MZ_PANEL);
    const size_t rows = ceil_div(count, parts), bytes = rows * w->row_bytes, scales = rows * w->row_scales;
    prefetch(place.data + part * bytes, bytes);
    if (place.scales) prefetch(place.scales + part * scales * scale_bytes(w), scales * scale_bytes(w));
    if (place.zeros) prefetch(place.zeros + part * scales, scales);
}

/* A lane's bytes are masked where they lie, which saves a shift. The top one would be signed, so it moves down. */
INLINE float byte_unit(int byte) { return byte == 3 ? 1 : 1 << 8 * byte; }

/* `row` and `depth` are multiples of LANES. Each lane sums its own rows, so nothing is transposed. */
INLINE void dot_columns(mz_format format, const mz_matrix *w, size_t row, size_t depth, size_t col, const float *x,
                        float *out) {
    const size_t code_offset = col / MZ_GROUP * group_bytes(format), scale_offset = scale_index(w, col) * MZ_PANEL;
    vf sums[QUADS][4];
    UNROLLED (int quad = 0; quad < QUADS; quad++)
        UNROLLED (int i = 0; i < 4; i++) sums[quad][i] = vf_set(0);
    for (size_t k = 0; k < depth; k += LANES) {
        const uint8_t *group = first_group(w, row + k).codes + code_offset;
        const size_t index = first_group(w, row + k).scale + scale_offset;
        const vf factor = vf_load(x + k) * load_scales(format, w, w->scales, index),
                 zero = load_zeros(format, w, index);
        UNROLLED (int quad = 0; quad < QUADS; quad++) {
            const vu bytes = (vu)load_codes(format, group, quad);
            UNROLLED (int i = 0; i < 4; i++) {
                const vu codes = i == 3 ? bytes >> 24 : bytes & 0xffu << 8 * i;
                sums[quad][i] = vf_fma(vi_to_float((vi)codes) - zero * byte_unit(i), factor, sums[quad][i]);
            }
        }
    }
    UNROLLED (int quad = 0; quad < QUADS; quad++) {
        UNROLLED (int i = 0; i < 4; i++) sums[quad][i] *= 1 / byte_unit(i);
        vf_sum4(out + 4 * quad, sums[quad]);
    }
}

/* out[t][c] = the sum over k < depth of space->tokens[t][k] * w[row + k][col + c], for c < MZ_STRIP. */
NOINLINE void multiply_transposed(const mz_matrix *w, size_t row, size_t depth, size_t col, workspace *space,
                                  size_t count, float *out) {
    if (is_packed(w->format) && w->format <= MZ_MXFP4 && count <= COLUMN_TOKENS && row % LANES == 0 &&
        depth % LANES == 0) {
        for (size_t t = 0; t < count; t++) {
#define DOTS(known, ...)                                                                                               \
    if (w->format == known) dot_columns(known, w, row, depth, col, space->tokens[t], out + t * MZ_STRIP);
            MZ_SIMPLE_FORMATS(DOTS)
#undef DOTS
        }
        return;
    }
    for (size_t k = 0; k < depth; k += SLICE) {
        const size_t part = min_size(SLICE, depth - k);
        expand_rows(w, row + k, col, part, space->slice);
        multiply_slice(space->slice, part, space->tokens, count, k, k > 0, out, MZ_STRIP, NULL, 0);
    }
}
