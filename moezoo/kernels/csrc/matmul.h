/* What dense layers and experts share: tokens in the form that a matrix reads, and one strip's product. */
#pragma once
#include "matmul_bf16.h"
#include "matmul_float.h"
#include "matmul_tiles.h"
#include "matmul_widened.h"

enum { BLOCK = 192 }; /* tokens that share one pass over a strip; their inputs should stay in L2 */

typedef enum { AS_FLOAT32, AS_INT8, AS_BFLOAT16 } token_form;

/* The form in which a matrix reads a call's tokens. Of a stack, a matrix gets `share` of them on average. */
INLINE token_form form_for(const mz_matrix *w, int exact, size_t tokens, size_t share) {
#ifdef HAS_TILES
    if (!exact && (w->format == MZ_BFLOAT16 || w->format == MZ_FP8) && share >= TILE_TOKENS) return AS_BFLOAT16;
    if (!exact && is_packed(w->format) && share >= PACKED_TILE_TOKENS) return AS_BFLOAT16;
#endif
#ifdef HAS_PAIR_DOT
    if (!exact && w->format == MZ_BFLOAT16) return AS_BFLOAT16;
    if (!exact && w->format == MZ_FP8 && tokens > MZ_STRIP) return AS_BFLOAT16; /* fewer would not repay a slice */
#endif
    (void)tokens, (void)share;
    return !exact && is_packed(w->format) ? AS_INT8 : AS_FLOAT32;
}

/* For matrices that share their input. Every format can read float32. */
INLINE token_form common_form(token_form a, token_form b) { return a == b ? a : AS_FLOAT32; }

/* Rows of tokens, zero-padded to whole groups. */
typedef struct {
    token_form form;
    size_t cols, stride;
    uint8_t *data;
} token_rows;

INLINE size_t form_bytes(token_form form) { /* of a group */
    return form == AS_INT8 ? sizeof(rounded_group) : MZ_GROUP * (form == AS_FLOAT32 ? 4 : 2);
}

static token_rows carve_tokens(arena *memory, size_t cols, token_form form, size_t count) {
    /* An odd number of cache lines, so that the tokens of a tile fall in different L1 sets. */
    const size_t stride = (ceil_div(ceil_div(cols, MZ_GROUP) * form_bytes(form), 64) | 1) * 64;
    return (token_rows){form, cols, stride, carve(memory, count * stride)};
}

INLINE void *token_row(const token_rows *rows, size_t token) { return rows->data + token * rows->stride; }

/* Writes the group that starts at `col`. Values past the end of the row are not read. */
INLINE void put_group(const token_rows *rows, size_t token, size_t col, const float *values) {
    float padded[MZ_GROUP];
    void *group = (uint8_t *)token_row(rows, token) + col / MZ_GROUP * form_bytes(rows->form);
    float *floats = rows->form == AS_FLOAT32 ? group : padded;
    UNROLLED (int i = 0; i < MZ_GROUP; i += LANES)
        vf_store(floats + i, load_floats_upto(MZ_FLOAT32, (const uint8_t *)values, i, rows->cols - col));
    if (rows->form == AS_INT8) round_group(padded, group);
#ifdef HAS_PAIR_DOT
    if (rows->form == AS_BFLOAT16) round_group_to_bf16(padded, group);
#endif
}

/* What rounding has left of a token's values from `col` on. */
INLINE vf load_rounded(const token_rows *rows, size_t token, size_t col) {
    if (rows->form == AS_BFLOAT16) return load_floats(MZ_BFLOAT16, token_row(rows, token), col);
    const rounded_group *group = (const rounded_group *)token_row(rows, token) + col / MZ_GROUP;
    return vi_to_float(vi_load_i8((const uint8_t *)group->codes + col % MZ_GROUP)) * group->scale;
}

typedef struct {
    const token_rows *rows;
    const float *x;
} fill_job;

static void fill_task(const void *context, size_t token, int thread) {
    const fill_job *job = context;
    const token_rows rows = *job->rows;
    (void)thread;
    for (size_t col = 0; col < rows.cols; col += MZ_GROUP)
        put_group(&rows, token, col, job->x + token * rows.cols + col);
}

static void fill_tokens(mz_host *host, const token_rows *rows, const float *x, size_t count) {
    const size_t cost = rows->form == AS_INT8 ? 8 : 1; /* rounding a value, beside copying it */
    run_light(host, fill_task, &(fill_job){rows, x}, count, count * rows->cols * cost);
}

/* One thread's scratch. */
typedef struct {
    _Alignas(64) float slice[SLICE * MZ_STRIP];
    float products[2][BLOCK * MZ_STRIP];
    uint8_t widened[WIDENED_BYTES];
    const void *tokens[BLOCK];
#ifdef HAS_TILES
    lined_group *lined; /* a copy of these tokens, kept while a thread's strips use the same ones: */
    const void *lined_tokens[BLOCK];
    size_t lined_count;
#endif
} workspace;

/* Whenever rows of tokens are written again. */
INLINE void forget_tokens(workspace *spaces, int threads) {
#ifdef HAS_TILES
    for (int thread = 0; thread < threads; thread++) spaces[thread].lined_count = 0;
#endif
    (void)spaces, (void)threads;
}

/* For up to `count` tokens at a time, of up to `cols` values. */
static workspace *carve_spaces(arena *memory, int threads, size_t count, size_t cols) {
    workspace *spaces = carve(memory, threads * sizeof(workspace));
#ifdef HAS_TILES
    const size_t rows = count < TILE_TOKENS ? 0 : round_up(min_size(count, BLOCK), TILE_ROWS);
    for (int thread = 0; thread < threads; thread++) {
        lined_group *lined = carve(memory, rows * ceil_div(cols, MZ_GROUP) * sizeof(lined_group));
        if (spaces) spaces[thread].lined = lined, spaces[thread].lined_count = 0;
    }
#endif
    (void)count, (void)cols;
    return spaces;
}

#ifdef HAS_PAIR_DOT
INLINE void multiply_pairs(const mz_matrix *w, int transposed, size_t row, workspace *space, size_t count, float *out,
                           const uint8_t *next) {
#ifdef HAS_TILES
    if (count >= TILE_TOKENS) {
        int is_lined = count == space->lined_count;
        for (size_t t = 0; t < count; t++) {
            is_lined = is_lined && space->lined_tokens[t] == space->tokens[t];
            space->lined_tokens[t] = space->tokens[t];
        }
        space->lined_count = count;
        if (!is_lined) line_up(space->tokens, count, ceil_div(input_count(w, transposed), MZ_GROUP), space->lined);
        multiply_on_tiles(w, transposed, row, space->lined, count, out, space->slice, next);
        return;
    }
#endif
    if (w->format == MZ_BFLOAT16 && !transposed) pair_dot_strip(w, row, space->tokens, count, out, next);
    else multiply_pair_slices(w, transposed, row, space->tokens, count, out, space->slice, next);
}
#endif

INLINE void multiply_rounded(const mz_matrix *w, size_t row, workspace *space, size_t count, float *out,
                             const uint8_t *next) {
    const strip_product job = {space->tokens, count, out, next, group_bytes(w->format), 0};
    if (!multiply_widened(w, row, &job, space->widened)) multiply_int(w, row, &job);
}

/* out[t][r] = space->tokens[t] . w[row + r] + bias, for r < MZ_STRIP. Rows past the matrix hold junk.
   `next` is the strip that this thread will probably read next. */
static void multiply(const mz_matrix *w, size_t row, token_form form, workspace *space, size_t count, float *out,
                     strip_place next) {
    /* A streaming tile paces these itself. */
    if (form != AS_INT8 || count > STREAM_TOKENS) prefetch_row_factors(next, MZ_STRIP);
    if (form == AS_INT8) multiply_rounded(w, row, space, count, out, strip_data(next));
#ifdef HAS_PAIR_DOT
    else if (form == AS_BFLOAT16) multiply_pairs(w, 0, row, space, count, out, strip_data(next));
#endif
    else multiply_float(w, row, space->tokens, count, out, MZ_STRIP, space->slice, strip_data(next));
    if (!w->bias) return;
    for (size_t r = 0; r < MZ_STRIP && row + r < w->rows; r += LANES) {
        const vf bias = vf_load_upto(w->bias + row + r, w->rows - row - r);
        for (float *p = out + r; p < out + count * MZ_STRIP; p += MZ_STRIP) vf_store(p, vf_load(p) + bias);
    }
}
