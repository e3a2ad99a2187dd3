/* What dense layers and experts share: tokens in the form that a matrix reads, and one strip's product. */
#pragma once
#include "matmul_float.h"
#include "matmul_int.h"

enum { BLOCK = 192 }; /* tokens that share one pass over a strip; their inputs should stay in L2 */

/* Rows of float32 or of rounded groups, zero-padded to whole groups. */
typedef struct {
    int rounded;
    size_t cols, stride;
    uint8_t *data;
} token_rows;

static token_rows carve_tokens(arena *memory, size_t cols, int rounded, size_t count) {
    const size_t bytes = ceil_div(cols, MZ_GROUP) * (rounded ? sizeof(rounded_group) : MZ_GROUP * sizeof(float));
    /* An odd number of cache lines, so that the tokens of a tile fall in different L1 sets. */
    const size_t stride = (ceil_div(bytes, 64) | 1) * 64;
    return (token_rows){rounded, cols, stride, carve(memory, count * stride)};
}

INLINE void *token_row(const token_rows *rows, size_t token) { return rows->data + token * rows->stride; }

/* Writes the group that starts at `col`. Values past the end of the row are not read. */
INLINE void put_group(const token_rows *rows, size_t token, size_t col, const float *values) {
    float padded[MZ_GROUP];
    float *floats = rows->rounded ? padded : (float *)token_row(rows, token) + col;
    UNROLLED (int i = 0; i < MZ_GROUP; i += LANES)
        vf_store(floats + i, load_floats_upto(MZ_FLOAT32, (const uint8_t *)values, i, rows->cols - col));
    if (rows->rounded) round_group(padded, (rounded_group *)token_row(rows, token) + col / MZ_GROUP);
}

typedef struct {
    const token_rows *rows;
    const float *x;
} fill_job;

static void fill_task(const void *context, size_t token, int thread) {
    const fill_job *job = context;
    const token_rows rows = *job->rows;
    (void)thread;
    for (size_t col = 0; col < rows.cols; col += MZ_GROUP) put_group(&rows, token, col, job->x + token * rows.cols + col);
}

static void fill_tokens(const mz_host *host, const token_rows *rows, const float *x, size_t count) {
    run_light(host, fill_task, &(fill_job){rows, x}, count, count * rows->cols);
}

/* One thread's scratch. */
typedef struct {
    _Alignas(64) float slice[SLICE * MZ_STRIP];
    float products[2][BLOCK * MZ_STRIP];
    const void *tokens[BLOCK];
} workspace;

INLINE const uint8_t *strip_address(const mz_matrix *w, size_t row) { return w->data + row * w->row_bytes; }

/* out[t][r] = space->tokens[t] . w[row + r] + bias, for r < MZ_STRIP. Rows past the matrix hold junk.
   `next` is the strip that this thread will probably read next; it is only prefetched, so any address will do. */
static void multiply(const mz_matrix *w, size_t row, int rounded, workspace *space, size_t count, float *out,
                     const uint8_t *next) {
    if (rounded) multiply_int(w, row, space->tokens, count, out, next);
    else multiply_float(w, row, space->tokens, count, out, MZ_STRIP, space->slice, next);
    if (!w->bias) return;
    for (size_t r = 0; r < MZ_STRIP && row + r < w->rows; r += LANES) {
        const vf bias = vf_load_upto(w->bias + row + r, w->rows - row - r);
        for (float *p = out + r; p < out + count * MZ_STRIP; p += MZ_STRIP) vf_store(p, vf_load(p) + bias);
    }
}
