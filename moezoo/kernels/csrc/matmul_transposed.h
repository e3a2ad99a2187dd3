/* Tokens times a group of columns of a matrix: for gradients, and when latent attention absorbs its keys' projection.
 */
#pragma once
#include "matmul.h"

enum {
    COLUMN_TOKENS = 16,   /* up to here packed codes are read in place, once for each token */
    GRADIENT_TOKENS = 24, /* from here on it pays to round the transpose */
};

/* A transposed product walks down the rows, which no CPU foresees. So each of a head's tasks fetches its part of the
   `count` rows from `row` on, for the next head. */
INLINE void prefetch_part(const mz_matrix *w, size_t row, size_t count, size_t part, size_t parts) {
    const size_t rows = ceil_div(count, parts);
    const strip_place place = find_strip(w, 0, row / MZ_PANEL * MZ_PANEL + part * rows);
    prefetch(strip_data(place), rows * w->row_bytes);
    prefetch_row_factors(place, rows);
}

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
            const vi bytes = load_codes(format, group, quad);
            UNROLLED (int i = 0; i < 4; i++)
                sums[quad][i] = vf_fma(byte_in_place(bytes, i) - zero * byte_unit(i), factor, sums[quad][i]);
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

/* The form in which the transpose of a whole matrix reads gradients, of which it gets `share` on average. */
INLINE token_form gradient_form(const mz_matrix *w, int exact, size_t share) {
    const token_form form = form_for(w, exact || share < GRADIENT_TOKENS, share, share);
#ifndef HAS_BYTE_DOT /* bytes would be little faster than floats */
    if (form == AS_INT8) return AS_FLOAT32;
#endif
    return form;
}

/* A stored scale serves a run of columns, but the sums now run down the rows. So each group of a column of the slice
   is rounded to bytes again, with a scale of its own. `out` is a widened strip whose rows are the columns. */
INLINE void round_columns(const float *slice, size_t groups, uint8_t *out) {
    for (size_t c = 0; c < MZ_STRIP; c += LANES)
        for (size_t group = 0; group < groups; group++) {
            const float *values = slice + group * MZ_GROUP * MZ_STRIP + c;
            uint8_t *lines = out + (c / MZ_PANEL * groups + group) * group_bytes(MZ_CENTRED_32) + c % MZ_PANEL * 4;
            vi largest = (vi)vf_set(1e-30f);
            UNROLLED (int k = 0; k < MZ_GROUP; k++)
                largest = vi_max(largest, vi_load(values + k * MZ_STRIP) & 0x7fffffff);
            const vf inverse = 127.f / (vf)largest;
            UNROLLED (int quad = 0; quad < QUADS; quad++) {
                vu codes = {0};
                UNROLLED (int i = 0; i < 4; i++) {
                    const vf rounded =
                        vf_fma(vf_load(values + (4 * quad + i) * MZ_STRIP), inverse, vf_set(ROUNDER + MIDDLE_CODE));
                    codes |= ((vu)rounded & 0xff) << 8 * i;
                }
                vf_store(lines + quad * LINE_BYTES, (vf)codes);
            }
            vf_store(lines + QUADS * LINE_BYTES, (vf)largest * (1.f / 127));
            vf_store(lines + (QUADS + 1) * LINE_BYTES, vf_set(MIDDLE_CODE));
        }
}

/* A group of columns, which is a few cache lines in each panel or row. */
INLINE void prefetch_columns(const mz_matrix *w, size_t col) {
    const size_t height = is_packed(w->format) ? MZ_PANEL : 1;
    const size_t bytes = is_packed(w->format) ? group_bytes(w->format) : MZ_GROUP * float_bytes(w->format);
    for (size_t row = 0; row < w->rows; row += height)
        prefetch(w->data + row * w->row_bytes + col / MZ_GROUP * bytes, bytes);
}

/* The same as multiply_transposed, over all the rows, for tokens in the form that gradient_form gave. */
NOINLINE void multiply_gradients(const mz_matrix *w, size_t col, token_form form, workspace *space, size_t count,
                                 float *out) {
    if (col + MZ_STRIP < w->cols) prefetch_columns(w, col + MZ_STRIP);
    if (form == AS_FLOAT32) multiply_transposed(w, 0, w->rows, col, space, count, out);
#ifdef HAS_PAIR_DOT
    if (form == AS_BFLOAT16) multiply_pairs(w, 1, col, space, count, out, NULL);
#endif
    for (size_t row = 0; form == AS_INT8 && row < w->rows; row += SLICE) {
        const size_t groups = expand_row_groups(w, row, col, space->slice) / MZ_GROUP;
        round_columns(space->slice, groups, space->widened);
        const mz_matrix wide = widened_strip(MZ_CENTRED_32, groups * MZ_GROUP, space->widened);
        strip_MZ_CENTRED_32(&wide, (strip_product){space->tokens, count, out, .first_group = row / MZ_GROUP});
    }
}
