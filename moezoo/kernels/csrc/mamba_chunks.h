/* Mamba-2 on a long run of tokens, a chunk at a time, as in ops/mamba.py.

   A head's state is read once and updated once for each chunk, and is kept transposed meanwhile, so that a lane is a
   channel and no sum crosses a vector. Within the chunk the mixer is attention, with C as queries and B as keys. */
#pragma once
#include "sequences.h"

enum {
    CHUNKED_TOKENS = 17,                 /* from here on, transposing the state pays */
    CHUNK = 6,                           /* tokens */
    CHUNK_VECTORS = LANES == 16 ? 4 : 2, /* of channels: with the tokens, they fill the registers */
    CHUNK_CHANNELS = CHUNK_VECTORS * LANES,
};

/* What a head's channels share. A last, short chunk is filled with tokens that change nothing. */
typedef struct {
    size_t count;
    const float *B[CHUNK], *C[CHUNK], *x[CHUNK];
    float *y[CHUNK];
    float from_start[CHUNK], to_end[CHUNK]; /* the decays up to and after each token */
    float scores[CHUNK][CHUNK];             /* [t][s], for s <= t */
} mamba_chunk;

INLINE size_t transposed_floats(const mz_mamba *call) { return round_up(call->width, CHUNK_CHANNELS) * call->size; }

INLINE float *transposed_place(const mz_mamba *call, float *state, size_t p, size_t n) {
    return state + (p / CHUNK_CHANNELS * call->size + n) * CHUNK_CHANNELS + p % CHUNK_CHANNELS;
}

static void prepare_chunk(const mz_mamba *call, size_t head, size_t token, size_t count, mamba_chunk *chunk) {
    const size_t group = head / (call->heads / call->groups), size = call->size;
    chunk->count = count;
    for (size_t t = 0; t < CHUNK; t++) {
        const size_t own = token + min_size(t, count - 1), place = own * call->heads + head;
        const float decay = t < count ? vf_exp(vf_set(call->log_decay[place]))[0] : 1;
        chunk->B[t] = call->B + (own * call->groups + group) * size;
        chunk->C[t] = call->C + (own * call->groups + group) * size;
        chunk->x[t] = call->x + place * call->width;
        chunk->y[t] = call->out + place * call->width;
        chunk->from_start[t] = t ? chunk->from_start[t - 1] * decay : decay;
        chunk->to_end[t] = t < count;
        for (size_t s = 0; s < t; s++) chunk->to_end[s] *= decay;
        for (size_t s = 0; s <= t; s++) {
            vf sum = vf_set(0);
            for (size_t n = 0; n < size; n += LANES)
                sum = vf_fma(vf_load_upto(chunk->C[t] + n, size - n), vf_load_upto(chunk->B[s] + n, size - n), sum);
            chunk->scores[t][s] = vf_sum(sum) * chunk->to_end[s];
        }
    }
}

/* The channels from `p` on, whose state is [size][CHUNK_CHANNELS]. */
NOINLINE void scan_chunk(const mamba_chunk *chunk, size_t p, size_t width, size_t size, float *state) {
    vf x[CHUNK][CHUNK_VECTORS], sums[CHUNK][CHUNK_VECTORS], carried[CHUNK][CHUNK_VECTORS];
    UNROLLED (int t = 0; t < CHUNK; t++)
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) sums[t][v] = vf_set(0);
    for (size_t n = 0; n < size; n++)
        UNROLLED (int t = 0; t < CHUNK; t++)
            UNROLLED (int v = 0; v < CHUNK_VECTORS; v++)
                sums[t][v] = vf_fma(vf_load(state + n * CHUNK_CHANNELS + v * LANES), vf_set(chunk->C[t][n]), sums[t][v]);
    UNROLLED (int t = 0; t < CHUNK; t++)
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) carried[t][v] = sums[t][v] * chunk->from_start[t];

    for (size_t t = 0; t < CHUNK; t++)
        for (size_t v = 0, c = p; v < CHUNK_VECTORS; v++, c += LANES) {
            x[t][v] = c < width ? vf_load_upto(chunk->x[t] + c, width - c) : vf_set(0);
            vf y = carried[t][v];
            for (size_t s = 0; s <= t; s++) y = vf_fma(x[s][v], vf_set(chunk->scores[t][s]), y);
            if (t < chunk->count && c < width) vf_store_upto(chunk->y[t] + c, y, width - c);
        }

    const vf decay = vf_set(chunk->from_start[CHUNK - 1]);
    UNROLLED (int t = 0; t < CHUNK; t++)
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) sums[t][v] = x[t][v] * chunk->to_end[t];
    for (size_t n = 0; n < size; n++, state += CHUNK_CHANNELS) {
        vf updated[CHUNK_VECTORS];
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) updated[v] = vf_load(state + v * LANES) * decay;
        UNROLLED (int t = 0; t < CHUNK; t++)
            UNROLLED (int v = 0; v < CHUNK_VECTORS; v++)
                updated[v] = vf_fma(sums[t][v], vf_set(chunk->B[t][n]), updated[v]);
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) vf_store(state + v * LANES, updated[v]);
    }
}

static void mamba_in_chunks(const mz_mamba *call, const mz_sequence *sequence, size_t head, float *transposed) {
    const size_t width = call->width, size = call->size, end = sequence->start + sequence->count;
    for (size_t p = 0; p < round_up(width, CHUNK_CHANNELS); p++)
        for (size_t n = 0; n < size; n++)
            *transposed_place(call, transposed, p, n) = p < width ? sequence->state[(head * width + p) * size + n] : 0;
    for (size_t token = sequence->start; token < end; token += CHUNK) {
        mamba_chunk chunk;
        prepare_chunk(call, head, token, min_size(CHUNK, end - token), &chunk);
        for (size_t p = 0; p < width; p += CHUNK_CHANNELS) scan_chunk(&chunk, p, width, size, transposed + p * size);
    }
    for (size_t p = 0; p < width; p++)
        for (size_t n = 0; n < size; n++)
            sequence->new_state[(head * width + p) * size + n] = *transposed_place(call, transposed, p, n);
}
