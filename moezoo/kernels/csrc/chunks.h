/* Mamba-2 and the delta rule on a long run of tokens, a chunk at a time, as in ops/mamba.py and ops/delta.py.

   A head's state is read and updated once for each chunk, not for each token. Meanwhile it is kept in bands of
   [size][CHUNK_CHANNELS], so that a lane is a channel and no sum crosses a vector. Within a chunk the mixer is
   attention. A last, short chunk is filled with tokens that change nothing. */
#pragma once
#include "sequences.h"

enum {
    CHUNKED_TOKENS = 17,                 /* from here on, copying the state into bands pays */
    CHUNK = 6,                           /* tokens */
    CHUNK_VECTORS = LANES == 16 ? 4 : 2, /* of channels: with the tokens, they fill the registers */
    CHUNK_CHANNELS = CHUNK_VECTORS * LANES,
};

typedef vf chunk_tile[CHUNK][CHUNK_VECTORS]; /* [token][a band's channels] */

/* A head's state, as its op stores it. */
typedef struct {
    size_t width, size;    /* channels, and each one's values */
    size_t channel, value; /* the strides of both */
} state_shape;

INLINE size_t band_floats(state_shape shape) { return round_up(shape.width, CHUNK_CHANNELS) * shape.size; }

INLINE float *band_place(state_shape shape, float *bands, size_t p, size_t n) {
    return bands + (p / CHUNK_CHANNELS * shape.size + n) * CHUNK_CHANNELS + p % CHUNK_CHANNELS;
}

static void to_bands(state_shape shape, const float *state, float *bands) {
    for (size_t p = 0; p < round_up(shape.width, CHUNK_CHANNELS); p++)
        for (size_t n = 0; n < shape.size; n++)
            *band_place(shape, bands, p, n) = p < shape.width ? state[p * shape.channel + n * shape.value] : 0;
}

static void from_bands(state_shape shape, float *bands, float *state) {
    for (size_t p = 0; p < shape.width; p++)
        for (size_t n = 0; n < shape.size; n++)
            state[p * shape.channel + n * shape.value] = *band_place(shape, bands, p, n);
}

INLINE float dot_floats(const float *a, const float *b, size_t size) {
    vf sum = vf_set(0);
    for (size_t n = 0; n < size; n += LANES)
        sum = vf_fma(vf_load_upto(a + n, size - n), vf_load_upto(b + n, size - n), sum);
    return vf_sum(sum);
}

/* out[t] = queries[t] @ band */
NOINLINE void read_band(const float *band, size_t size, const float *const queries[CHUNK], chunk_tile out) {
    chunk_tile sums;
    UNROLLED (int t = 0; t < CHUNK; t++)
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) sums[t][v] = vf_set(0);
    for (size_t n = 0; n < size; n++, band += CHUNK_CHANNELS)
        UNROLLED (int t = 0; t < CHUNK; t++)
            UNROLLED (int v = 0; v < CHUNK_VECTORS; v++)
                sums[t][v] = vf_fma(vf_load(band + v * LANES), vf_set(queries[t][n]), sums[t][v]);
    UNROLLED (int t = 0; t < CHUNK; t++)
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) out[t][v] = sums[t][v];
}

/* band = decays * band + keys.T @ values. `stride` is 0 where all rows share a decay. */
NOINLINE void update_band(float *band, size_t size, const float *decays, size_t stride, const float *const keys[CHUNK],
                          chunk_tile values) {
    chunk_tile held;
    UNROLLED (int t = 0; t < CHUNK; t++)
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) held[t][v] = values[t][v];
    for (size_t n = 0; n < size; n++, band += CHUNK_CHANNELS) {
        vf updated[CHUNK_VECTORS];
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) updated[v] = vf_load(band + v * LANES) * decays[n * stride];
        UNROLLED (int t = 0; t < CHUNK; t++)
            UNROLLED (int v = 0; v < CHUNK_VECTORS; v++)
                updated[v] = vf_fma(held[t][v], vf_set(keys[t][n]), updated[v]);
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) vf_store(band + v * LANES, updated[v]);
    }
}

/* Mamba-2: C is the queries, B the keys and x the values. A head has one decay. */
typedef struct {
    size_t count;
    const float *B[CHUNK], *C[CHUNK], *x[CHUNK];
    float *y[CHUNK];
    float from_start[CHUNK], to_end[CHUNK]; /* the decays up to and after each token */
    float scores[CHUNK][CHUNK];             /* [t][s], for s <= t */
} mamba_chunk;

INLINE state_shape mamba_shape(const mz_mamba *call) { return (state_shape){call->width, call->size, call->size, 1}; }

static void prepare_mamba(const mz_mamba *call, size_t head, size_t token, size_t count, mamba_chunk *chunk) {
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
        for (size_t s = 0; s <= t; s++)
            chunk->scores[t][s] = dot_floats(chunk->C[t], chunk->B[s], size) * chunk->to_end[s];
    }
}

/* The band of the channels from `p` on. */
static void scan_mamba(const mamba_chunk *chunk, size_t p, size_t width, size_t size, float *band) {
    chunk_tile x, carried, written;
    read_band(band, size, chunk->C, carried);
    for (size_t t = 0; t < CHUNK; t++)
        for (size_t v = 0, c = p; v < CHUNK_VECTORS; v++, c += LANES) {
            x[t][v] = c < width ? vf_load_upto(chunk->x[t] + c, width - c) : vf_set(0);
            written[t][v] = x[t][v] * chunk->to_end[t];
            vf y = carried[t][v] * chunk->from_start[t];
            for (size_t s = 0; s <= t; s++) y = vf_fma(x[s][v], vf_set(chunk->scores[t][s]), y);
            if (t < chunk->count && c < width) vf_store_upto(chunk->y[t] + c, y, width - c);
        }
    update_band(band, size, &chunk->from_start[CHUNK - 1], 0, chunk->B, written);
}

static void mamba_in_chunks(const mz_mamba *call, const mz_sequence *sequence, size_t head, float *bands) {
    const size_t width = call->width, size = call->size, end = sequence->start + sequence->count;
    to_bands(mamba_shape(call), sequence->state + head * width * size, bands);
    for (size_t token = sequence->start; token < end; token += CHUNK) {
        mamba_chunk chunk;
        prepare_mamba(call, head, token, min_size(CHUNK, end - token), &chunk);
        for (size_t p = 0; p < width; p += CHUNK_CHANNELS) scan_mamba(&chunk, p, width, size, bands + p * size);
    }
    from_bands(mamba_shape(call), bands, sequence->new_state + head * width * size);
}

/* The delta rule: a token writes the error between its value and what the state holds for its key, and so depends on
   the errors before it. Each key channel may have its own decay, which is folded into the queries and keys. Nothing
   divides by one. */
typedef struct {
    size_t count, place[CHUNK];
    const float *queries[CHUNK], *keys[CHUNK]; /* decayed from the chunk's start */
    const float *written[CHUNK];               /* keys, decayed to its end */
    const float *decays;                       /* over all of it */
    float query_scores[CHUNK][CHUNK], key_scores[CHUNK][CHUNK];
} delta_chunk;

INLINE state_shape delta_shape(const mz_delta *call) {
    return (state_shape){call->value_width, call->key_width, 1, call->value_width};
}

INLINE size_t delta_floats(const mz_delta *call) {
    return round_up(band_floats(delta_shape(call)) + (3 * CHUNK + 2) * call->key_width, CHUNK_CHANNELS);
}

/* Where q and k start for the head at `place`, which counts the value heads of all tokens. */
INLINE size_t key_start(const mz_delta *call, size_t place) {
    return quotient(place * call->key_heads, call->heads) * call->key_width;
}

/* out = a * b */
INLINE void multiply_floats(float *out, const float *a, const float *b, size_t size) {
    for (size_t n = 0; n < size; n += LANES)
        vf_store_upto(out + n, vf_load_upto(a + n, size - n) * vf_load_upto(b + n, size - n), size - n);
}

static void prepare_delta(const mz_delta *call, size_t head, size_t token, size_t count, float *scratch,
                          delta_chunk *chunk) {
    const size_t size = call->key_width;
    float *queries = scratch, *keys = queries + CHUNK * size, *written = keys + CHUNK * size;
    float *decays = written + CHUNK * size, *repeated = decays + size;
    for (size_t n = 0; n < size; n++) decays[n] = 1;
    chunk->count = count;
    chunk->decays = decays;
    for (size_t t = 0; t < count; t++) {
        const size_t place = chunk->place[t] = (token + t) * call->heads + head;
        const float *q = call->q + key_start(call, place), *k = call->k + key_start(call, place);
        const float *decay = call->decay + place * call->decays;
        if (call->decays < size) {
            for (size_t n = 0; n < size; n += LANES) vf_store_upto(repeated + n, vf_set(*decay), size - n);
            decay = repeated;
        }
        multiply_floats(decays, decays, decay, size);
        multiply_floats(queries + t * size, q, decays, size);
        multiply_floats(keys + t * size, k, decays, size);
        for (size_t s = 0; s < t; s++) {
            multiply_floats(written + s * size, written + s * size, decay, size);
            chunk->query_scores[t][s] = dot_floats(q, written + s * size, size);
            chunk->key_scores[t][s] = dot_floats(k, written + s * size, size);
        }
        for (size_t n = 0; n < size; n += LANES)
            vf_store_upto(written + t * size + n, vf_load_upto(k + n, size - n), size - n);
        chunk->query_scores[t][t] = dot_floats(q, k, size);
    }
    for (size_t t = 0; t < CHUNK; t++) {
        const size_t own = min_size(t, count - 1) * size;
        chunk->queries[t] = queries + own;
        chunk->keys[t] = keys + own;
        chunk->written[t] = written + own;
    }
}

/* The band of the value channels from `p` on. */
static void scan_delta(const mz_delta *call, const delta_chunk *chunk, size_t p, float *band) {
    const size_t width = call->value_width;
    chunk_tile held, carried, errors;
    read_band(band, call->key_width, chunk->keys, held);
    read_band(band, call->key_width, chunk->queries, carried);
    for (size_t t = 0; t < CHUNK; t++)
        for (size_t v = 0, c = p; v < CHUNK_VECTORS; v++, c += LANES) {
            errors[t][v] = vf_set(0);
            if (t >= chunk->count || c >= width) continue;
            const size_t place = chunk->place[t];
            vf error = vf_load_upto(call->v + place * width + c, width - c) - held[t][v], y = carried[t][v];
            for (size_t s = 0; s < t; s++) error = vf_fma(errors[s][v], vf_set(-chunk->key_scores[t][s]), error);
            errors[t][v] = error * call->beta[place];
            for (size_t s = 0; s <= t; s++) y = vf_fma(errors[s][v], vf_set(chunk->query_scores[t][s]), y);
            vf_store_upto(call->out + place * width + c, y, width - c);
        }
    update_band(band, call->key_width, chunk->decays, 1, chunk->written, errors);
}

static void delta_in_chunks(const mz_delta *call, const mz_sequence *sequence, size_t head, float *bands) {
    const size_t width = call->value_width, size = call->key_width, end = sequence->start + sequence->count;
    to_bands(delta_shape(call), sequence->state + head * width * size, bands);
    for (size_t token = sequence->start; token < end; token += CHUNK) {
        delta_chunk chunk;
        prepare_delta(call, head, token, min_size(CHUNK, end - token), bands + band_floats(delta_shape(call)), &chunk);
        for (size_t p = 0; p < width; p += CHUNK_CHANNELS) scan_delta(call, &chunk, p, bands + p * size);
    }
    from_bands(delta_shape(call), bands, sequence->new_state + head * width * size);
}
