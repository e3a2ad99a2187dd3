/* The backward pass of causal attention over one whole sequence, in float32. The weights are computed again.

   A task is one head. It takes a strip of queries at a time, with one in each lane, so that every step is a product
   with a slice, and the softmax needs no sum across a vector. */
#pragma once
#include "matmul_float.h"

typedef struct {
    const mz_attention_gradient *call;
    uint8_t *spaces;
    size_t space_bytes;
} attention_gradient_job;

typedef struct {
    float *slice;
    float *weights, *of_scores; /* [key][query of the strip] */
    const void **rows;
} gradient_space;

static gradient_space carve_gradient_space(const mz_attention_gradient *call, arena *memory) {
    const size_t widest = round_up(max_size(call->width, call->value_width), MZ_STRIP);
    gradient_space space;
    space.slice = carve(memory, widest * MZ_STRIP * sizeof(float));
    space.weights = carve(memory, call->tokens * MZ_STRIP * sizeof(float));
    space.of_scores = carve(memory, call->tokens * MZ_STRIP * sizeof(float));
    space.rows = carve(memory, max_size(call->tokens, widest) * sizeof(void *));
    return space;
}

/* One head of [tokens, heads, width], as a matrix with a row for each token. */
INLINE mz_matrix head_matrix(const mz_attention_gradient *call, const float *x, size_t head, size_t width) {
    return (mz_matrix){.format = MZ_FLOAT32,
                       .rows = call->tokens,
                       .cols = width,
                       .data = (const uint8_t *)(x + head * width),
                       .row_bytes = call->heads * width * sizeof(float)};
}

INLINE const void *const *list_float_rows(gradient_space space, const float *first, size_t stride, size_t count) {
    for (size_t i = 0; i < count; i++) space.rows[i] = first + i * stride;
    return space.rows;
}

/* out[key][i] = by_key[key] . by_query[first + i] */
static void dot_with_keys(gradient_space space, const mz_matrix *by_query, size_t first, const float *by_key,
                          size_t keys, float *out) {
    expand_columns(by_query, first, 0, by_query->cols, space.slice);
    multiply_slice(space.slice, by_query->cols,
                   list_float_rows(space, by_key, round_up(by_query->cols, MZ_STRIP), keys), keys, 0, 0, out, MZ_STRIP,
                   NULL, 0);
}

/* out[key] += the sum over the strip's queries i of factors[key][i] * by_query[first + i] */
static void add_to_keys(gradient_space space, const mz_matrix *by_query, size_t first, const float *factors,
                        size_t keys, float *out) {
    const size_t count = keys - first, stride = round_up(by_query->cols, MZ_STRIP);
    list_float_rows(space, factors, MZ_STRIP, keys);
    for (size_t col = 0; col < by_query->cols; col += MZ_STRIP) {
        expand_rows(by_query, first, col, count, space.slice);
        multiply_slice(space.slice, count, space.rows, keys, 0, 1, out + col, stride, NULL, 0);
    }
}

/* Turns scores into weights, and the weights' gradients into the scores'. The lanes are queries from `first` on. */
static void through_softmax(float *weights, float *gradients, size_t first, size_t keys, float scale) {
    const vi queries = vi_lane_index() + (int32_t)first;
    vf largest = vf_set(MINUS_INFINITY), total = vf_set(0), mean = vf_set(0);
    for (size_t key = 0; key < keys; key++) {
        float *own = weights + key * MZ_STRIP;
        vf_store(own, vf_select(queries >= (int32_t)key, vf_load(own) * scale, vf_set(MINUS_INFINITY)));
        largest = vf_max(largest, vf_load(own));
    }
    for (size_t i = 0; i < keys * MZ_STRIP; i += MZ_STRIP) {
        const vf weight = vf_exp(vf_load(weights + i) - largest);
        vf_store(weights + i, weight);
        total += weight, mean = vf_fma(weight, vf_load(gradients + i), mean);
    }
    const vf inverse = 1 / total;
    for (size_t i = 0; i < keys * MZ_STRIP; i += MZ_STRIP) {
        const vf weight = vf_load(weights + i) * inverse;
        vf_store(weights + i, weight);
        vf_store(gradients + i, weight * (vf_load(gradients + i) - mean * inverse) * scale);
    }
}

static void attention_gradient_task(const void *context, size_t head, int thread) {
    const attention_gradient_job *job = context;
    const mz_attention_gradient *call = job->call;
    const gradient_space space = carve_gradient_space(call, &(arena){job->spaces + thread * job->space_bytes, 0});
    const size_t tokens = call->tokens, width = call->width, value_width = call->value_width;
    const size_t kv_head = head / (call->heads / call->kv_heads), padded = round_up(tokens, MZ_STRIP);
    const mz_matrix queries = head_matrix(call, call->queries, head, width);
    const mz_matrix of_outputs = head_matrix(call, call->of_outputs, head, value_width);
    const size_t key_floats = tokens * round_up(width, MZ_STRIP),
                 value_floats = tokens * round_up(value_width, MZ_STRIP);
    const float *keys = call->keys + kv_head * key_floats, *values = call->values + kv_head * value_floats;
    float *of_keys = call->of_keys + head * key_floats, *of_values = call->of_values + head * value_floats;
    for (size_t first = 0; first < tokens; first += MZ_STRIP) {
        const size_t seen = min_size(first + MZ_STRIP, tokens);
        dot_with_keys(space, &queries, first, keys, seen, space.weights);
        dot_with_keys(space, &of_outputs, first, values, seen, space.of_scores);
        for (size_t lane = 0; lane < MZ_STRIP; lane += LANES)
            through_softmax(space.weights + lane, space.of_scores + lane, first + lane, seen, call->scale);
        add_to_keys(space, &of_outputs, first, space.weights, seen, of_values);
        add_to_keys(space, &queries, first, space.of_scores, seen, of_keys);
        list_float_rows(space, call->key_channels + kv_head * width * padded, padded, width);
        multiply_slice(space.of_scores, seen, space.rows, width, 0, 0, call->of_queries + head * width * padded + first,
                       padded, NULL, 0);
    }
}

static mz_status attention_gradient(mz_host *host, const mz_attention_gradient *call) {
    arena memory = {0};
    carve_gradient_space(call, &memory);
    const attention_gradient_job job = {call, host->reserve(host, host->threads * memory.used), memory.used};
    if (!job.spaces) return MZ_NO_MEMORY;
    host->run(host, attention_gradient_task, &job, call->heads);
    return MZ_OK;
}
