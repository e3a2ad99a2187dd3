/* Sparse attention's indexer: pooling its keys, scoring them, and keeping each token's best. */
#pragma once
#include "matmul_float.h"
#include "sequences.h"

enum {
    SELECT_TOKENS = 64, /* whose scores are held at once */
    SCORE_TOKENS = 4,   /* in a task: they share one expansion of the keys */
    SCORE_RUNS = 512,   /* in a task */
};

/* Each channel is a softmax-weighted mean over the run that ends at the token. */
static void pool_task(const void *context, size_t token, int thread) {
    const mz_pool call = *(const mz_pool *)context;
    const mz_sequence *sequence = sequence_of(call.batch, token);
    const size_t end = held_row(sequence, token) + 1, seen = min_size(end, call.pool);
    const float *keys = (const float *)sequence->held.data + (end - seen) * call.width;
    const float *gates = keys + sequence->held.data_step / sizeof(float);
    const float *bias = call.bias + (call.pool - seen) * call.width;
    (void)thread;
    for (size_t c = 0; c < call.width; c += LANES) {
        const size_t left = call.width - c;
        vf largest = vf_set(-__FLT_MAX__), total = vf_set(0), sum = vf_set(0);
        for (size_t at = c; at < seen * call.width; at += call.width)
            largest = vf_max(largest, vf_load_upto(gates + at, left) + vf_load_upto(bias + at, left));
        for (size_t at = c; at < seen * call.width; at += call.width) {
            const vf weight = vf_exp(vf_load_upto(gates + at, left) + vf_load_upto(bias + at, left) - largest);
            total += weight;
            sum = vf_fma(weight, vf_load_upto(keys + at, left), sum);
        }
        vf_store_upto(call.out + token * call.width + c, sum / total, left);
    }
}

static mz_status pool(mz_host *host, const mz_pool *call) {
    if (!holds_float32(call->batch)) return MZ_BAD_STATE;
    run_light(host, pool_task, call, call->batch->tokens, call->batch->tokens * call->pool * call->width);
    return MZ_OK;
}

typedef struct {
    const mz_select *call;
    size_t start, end; /* the tokens in hand */
    size_t stride;     /* of a token's scores: whole tasks */
    size_t query_stride, space_bytes;
    int32_t *scores; /* as integers in the floats' order */
    uint8_t *spaces; /* a slice, the products of a strip, the queries, and their addresses */
} select_job;

INLINE size_t finished_runs(const mz_select *call, const mz_sequence *sequence, size_t token) {
    return finished_rows(call->keys, sequence, token) / call->pool;
}

/* `count` tokens of one sequence, by the runs from `from` that a task takes. */
static void score_runs(const select_job *job, const mz_sequence *sequence, size_t token, size_t count, size_t from,
                       float *slice) {
    const mz_select *call = job->call;
    mz_matrix keys = sequence->held;
    keys.rows = finished_runs(call, sequence, token + count - 1);
    if (from >= keys.rows || keys.rows <= call->best) return;
    keys.data += (call->pool - 1) * keys.row_bytes;
    keys.row_bytes *= call->pool;
    float *products = slice + SLICE * MZ_STRIP, *padded = products + SCORE_TOKENS * call->heads * MZ_STRIP;
    const void **queries = (const void **)(padded + SCORE_TOKENS * call->heads * job->query_stride);
    for (size_t i = 0; i < count * call->heads; i++) {
        const uint8_t *query = (const uint8_t *)(call->queries + (token * call->heads + i) * call->width);
        for (size_t c = 0; c < job->query_stride; c += LANES)
            vf_store(padded + i * job->query_stride + c, load_floats_upto(MZ_FLOAT32, query, c, call->width));
        queries[i] = padded + i * job->query_stride;
    }
    for (size_t run = from; run < min_size(from + SCORE_RUNS, keys.rows); run += MZ_STRIP) {
        multiply_float(&keys, run, queries, count * call->heads, products, MZ_STRIP, slice,
                       float_row(&keys, run + MZ_STRIP));
        for (size_t t = 0; t < count; t++)
            for (size_t r = 0; r < MZ_STRIP; r += LANES) {
                vf score = vf_set(0);
                for (size_t head = 0; head < call->heads; head++) {
                    const vf product = vf_load(products + (t * call->heads + head) * MZ_STRIP + r);
                    const float weight = call->weights[(token + t) * call->heads + head];
                    score = vf_fma(vf_max(vf_set(0), product), vf_set(weight), score);
                }
                const vi ordered = (vi)score ^ ((vi)score >> 31 & 0x7fffffff);
                vf_store(job->scores + (token + t - job->start) * job->stride + run + r, (vf)ordered);
            }
    }
}

static void score_task(const void *context, size_t task, int thread) {
    const select_job *job = context;
    const size_t shares = job->stride / SCORE_RUNS, start = job->start + task / shares * SCORE_TOKENS;
    const size_t end = min_size(start + SCORE_TOKENS, job->end);
    for (size_t token = start, count; token < end; token += count) {
        const mz_sequence *sequence = sequence_of(job->call->keys, token);
        count = min_size(end, sequence->start + sequence->count) - token;
        score_runs(job, sequence, token, count, task % shares * SCORE_RUNS,
                   (float *)(job->spaces + thread * job->space_bytes));
    }
}

static size_t count_above(const int32_t *scores, size_t total, int32_t bound) {
    vi counts = {0};
    for (size_t i = 0; i < total; i += LANES)
        counts -= (vi_load(scores + i) > bound) & (vi_lane_index() < (int32_t)(total - i));
    size_t count = 0;
    UNROLLED (int lane = 0; lane < LANES; lane++) count += counts[lane];
    return count;
}

/* The rank-th largest, by bisection: 32 vector passes cost less than a scalar sort's one. */
static int32_t find_cutoff(const int32_t *scores, size_t total, size_t rank) {
    int64_t low = INT32_MIN;
    for (int64_t high = INT32_MAX; low < high;) {
        const int64_t middle = (low + high) >> 1;
        if (count_above(scores, total, (int32_t)middle) < rank) high = middle;
        else low = middle + 1;
    }
    return (int32_t)low;
}

/* The runs come out in order of position. Ties go to the earlier. */
static void choose_task(const void *context, size_t task, int thread) {
    const select_job *job = context;
    const mz_select *call = job->call;
    const size_t token = job->start + task, places = call->best * call->pool;
    const mz_sequence *sequence = sequence_of(call->keys, token);
    const size_t runs = finished_runs(call, sequence, token), padding = call->keys->rate > 1 ? 0 : sequence->padding;
    const int32_t *scores = job->scores + task * job->stride;
    int32_t *out = call->out + token * (places + call->tail);
    (void)thread;
    const int scored = runs > call->best;
    const int32_t cutoff = scored ? find_cutoff(scores, runs, call->best) : 0;
    size_t ties = scored ? call->best - count_above(scores, runs, cutoff) : 0, place = 0;
    for (size_t run = 0; run < runs; run++) {
        if (scored && (scores[run] < cutoff || (scores[run] == cutoff && !ties))) continue;
        ties -= scored && scores[run] == cutoff;
        for (size_t i = 0; i < call->pool; i++) out[place++] = (int32_t)(padding + run * call->pool + i);
    }
    while (place < places) out[place++] = -1;
    for (size_t position = runs * call->pool; place < places + call->tail; position++)
        out[place++] = position <= position_of(sequence, token) ? (int32_t)(padding + position) : -1;
}

static mz_status select_keys(mz_host *host, const mz_select *call) {
    const mz_batch *batch = call->keys;
    select_job job = {.call = call, .stride = SCORE_RUNS, .query_stride = round_up(call->width, MZ_GROUP) + 16};
    for (size_t i = 0; i < batch->count; i++) {
        if (batch->sequences[i].first || batch->sequences[i].held.format == MZ_BLOCKS) return MZ_BAD_STATE;
        job.stride = max_size(job.stride, round_up(batch->sequences[i].held.rows / call->pool, SCORE_RUNS));
    }
    const size_t query_bytes = (MZ_STRIP + job.query_stride) * sizeof(float) + sizeof(void *);
    job.space_bytes = round_up(SLICE * MZ_STRIP * sizeof(float) + SCORE_TOKENS * call->heads * query_bytes, 64);
    const size_t score_bytes = min_size(batch->tokens, SELECT_TOKENS) * job.stride * sizeof(int32_t);
    job.spaces = host->reserve(host, host->threads * job.space_bytes + score_bytes);
    if (!job.spaces) return MZ_NO_MEMORY;
    job.scores = (int32_t *)(job.spaces + host->threads * job.space_bytes);
    for (; job.start < batch->tokens; job.start = job.end) {
        job.end = min_size(job.start + SELECT_TOKENS, batch->tokens);
        host->run(host, score_task, &job, ceil_div(job.end - job.start, SCORE_TOKENS) * (job.stride / SCORE_RUNS));
        host->run(host, choose_task, &job, job.end - job.start);
    }
    return MZ_OK;
}
