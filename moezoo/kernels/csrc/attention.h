/* Causal grouped-query attention with a running softmax: the score matrix is never stored.

   A "query" is one head of one token. Queries that share a key head go through together, so the cache is read
   once for all of them. The keys are an ordinary float matrix, and the values are already an expanded slice. */
#pragma once
#include "matmul_float.h"

enum { QUERY_BLOCK = 96, KEY_BLOCK = SLICE / 2, SCORE_STRIDE = KEY_BLOCK + 16 };
/* With few queries, as in decode, the keys are shared out too. The shares depend on the sizes alone. */
enum { TASKS_WANTED = 128, LEAST_KEY_SHARE = 2 * KEY_BLOCK };

typedef struct {
    _Alignas(64) float slice[SLICE * MZ_STRIP];
    float scores[QUERY_BLOCK * SCORE_STRIDE];
    float padding[KEY_BLOCK]; /* 1 for a masked key, else 0 */
    float largest[QUERY_BLOCK], total[QUERY_BLOCK];
    const void *queries[QUERY_BLOCK], *score_rows[QUERY_BLOCK];
    _Alignas(64) float rows[]; /* QUERY_BLOCK scaled queries, then as many sums of values */
} attention_space;

typedef struct {
    const mz_attention *call;
    size_t group, blocks, query_stride, sum_stride, space_bytes;
    size_t shares, share_keys;
    float *partials; /* with several shares, for each share and query: its largest score, its total and its sums */
    uint8_t *spaces;
} attention_job;

/* Turns one query's scores for keys [from, to) of a block into weights, and zeroes the others. */
INLINE void softmax_step(attention_space *space, size_t query, size_t depth, int32_t from, int32_t to, float *sums,
                         size_t sum_width) {
    float *scores = space->scores + query * SCORE_STRIDE;
    vf largest = vf_set(space->largest[query]), total = vf_set(0);
    for (size_t k = 0; k < depth; k += LANES) {
        const vi key = vi_lane_index() + (int32_t)k;
        const vi visible = (key >= from) & (key < to) & (vf_load(space->padding + k) == 0);
        const vf score = vf_select(visible, vf_load(scores + k), vf_set(MINUS_INFINITY));
        vf_store(scores + k, score);
        largest = vf_max(largest, score);
    }
    largest = vf_spread_max(largest);
    for (size_t k = 0; k < depth; k += LANES) {
        const vf weight = vf_exp(vf_load(scores + k) - largest);
        vf_store(scores + k, weight);
        total += weight;
    }
    const vf fade = vf_exp(space->largest[query] - largest);
    for (size_t i = 0; i < sum_width; i += LANES) vf_store(sums + i, vf_load(sums + i) * fade);
    space->total[query] = space->total[query] * fade[0] + vf_sum(total);
    space->largest[query] = largest[0];
}

INLINE int32_t place_in_block(size_t key, size_t block_start) {
    return (int32_t)min_size(max_size(key, block_start) - block_start, KEY_BLOCK);
}

INLINE size_t window_start(size_t end, size_t window) { return end > window ? end - window : 0; }

INLINE float *partial(const attention_job *job, size_t query, size_t share) {
    return job->partials + (query * job->shares + share) * (job->sum_stride + 2);
}

INLINE void store_output(const mz_attention *call, size_t query, const float *sums, float total) {
    const size_t width = call->values.first.cols;
    const float inverse = total == 0 ? 0 : 1 / total; /* a padding token sees no key */
    for (size_t c = 0; c < width; c += LANES)
        vf_store_upto(call->out + query * width + c, vf_load(sums + c) * inverse, width - c);
}

/* One block of the queries of one key head, by one share of the keys. */
static void attention_task(const void *context, size_t shared_task, int thread) {
    const attention_job *job = context;
    const size_t task = shared_task / job->shares, share = shared_task % job->shares;
    const mz_attention *call = job->call;
    attention_space *space = (attention_space *)(job->spaces + thread * job->space_bytes);
    const size_t kv_head = task / job->blocks % call->kv_heads, sequence = task / job->blocks / call->kv_heads;
    const size_t first = task % job->blocks * QUERY_BLOCK,
                 count = min_size(QUERY_BLOCK, call->tokens * job->group - first);
    const mz_matrix keys = head_matrix(&call->keys, sequence, kv_head),
                    values = head_matrix(&call->values, sequence, kv_head);
    float *sums = space->rows + QUERY_BLOCK * job->query_stride;

    size_t places[QUERY_BLOCK], ends[QUERY_BLOCK]; /* a query's row in the input, and the end of the keys it sees */
    for (size_t i = 0; i < count; i++) {
        const size_t token = (first + i) / job->group, head = kv_head * job->group + (first + i) % job->group;
        places[i] = (sequence * call->tokens + token) * call->heads + head;
        ends[i] = keys.rows - call->tokens + token + 1;
        float *scaled = space->rows + i * job->query_stride;
        const uint8_t *query = (const uint8_t *)(call->queries + places[i] * keys.cols);
        for (size_t c = 0; c < job->query_stride; c += LANES)
            vf_store(scaled + c, load_floats_upto(MZ_FLOAT32, query, c, keys.cols) * call->scale);
        for (size_t c = 0; c < job->sum_stride; c += LANES) vf_store(sums + i * job->sum_stride + c, vf_set(0));
        space->queries[i] = scaled;
        space->score_rows[i] = space->scores + i * SCORE_STRIDE;
        /* A sink is a key with no value that has already been seen. Without one, start low but finite. */
        const int sink = share == 0 && call->sinks && call->sinks[head] != MINUS_INFINITY;
        space->largest[i] = sink ? call->sinks[head] : -__FLT_MAX__;
        space->total[i] = sink;
    }

    const size_t start = window_start(ends[0], call->window) + share * job->share_keys;
    const size_t stop = min_size(ends[count - 1], start + job->share_keys);
    for (size_t key = start; key < stop; key += KEY_BLOCK) {
        const size_t depth = min_size(KEY_BLOCK, stop - key);
        for (size_t k = 0; k < KEY_BLOCK; k += LANES) vf_store(space->padding + k, vf_set(0));
        if (call->mask)
            for (size_t k = 0; k < depth; k++) space->padding[k] = !call->mask[sequence * call->mask_step + key + k];
        for (size_t k = 0; k < depth; k += MZ_STRIP)
            multiply_float(&keys, key + k, space->queries, count, space->scores + k, SCORE_STRIDE, space->slice,
                           float_row(&values, key + k));
        for (size_t i = 0; i < count; i++)
            softmax_step(space, i, depth, place_in_block(window_start(ends[i], call->window), key),
                         place_in_block(ends[i], key), sums + i * job->sum_stride, job->sum_stride);
        const size_t strips = job->sum_stride / MZ_STRIP,
                     ahead_bytes = depth * keys.cols * float_bytes(keys.format) / strips;
        for (size_t strip = 0; strip < strips; strip++) {
            expand_rows(&values, key, strip * MZ_STRIP, depth, space->slice);
            multiply_slice(space->slice, depth, space->score_rows, count, 0, 1, sums + strip * MZ_STRIP,
                           job->sum_stride, float_row(&keys, key + KEY_BLOCK) + strip * ahead_bytes, ahead_bytes);
        }
    }

    for (size_t i = 0; i < count; i++) {
        if (job->shares == 1) {
            store_output(call, places[i], sums + i * job->sum_stride, space->total[i]);
            continue;
        }
        float *kept = partial(job, places[i], share);
        kept[0] = space->largest[i], kept[1] = space->total[i];
        for (size_t c = 0; c < job->sum_stride; c += LANES)
            vf_store(kept + 2 + c, vf_load(sums + i * job->sum_stride + c));
    }
}

static void merge_task(const void *context, size_t query, int thread) {
    const attention_job *job = context;
    float *sums = partial(job, query, 0) + 2, largest = sums[-2], total = 0;
    (void)thread;
    for (size_t share = 1; share < job->shares; share++)
        if (partial(job, query, share)[0] > largest) largest = partial(job, query, share)[0];
    for (size_t share = 0; share < job->shares; share++) {
        const float *kept = partial(job, query, share);
        const vf fade = vf_exp(vf_set(kept[0] - largest));
        total += kept[1] * fade[0];
        for (size_t c = 0; c < job->sum_stride; c += LANES)
            vf_store(sums + c, vf_fma(vf_load(kept + 2 + c), fade, share ? vf_load(sums + c) : vf_set(0)));
    }
    store_output(job->call, query, sums, total);
}

static mz_status attention(mz_host *host, const mz_attention *call) {
    attention_job job = {.call = call, .group = call->heads / call->kv_heads};
    job.blocks = ceil_div(call->tokens * job.group, QUERY_BLOCK);
    const size_t tasks = call->batch * call->kv_heads * job.blocks, queries = call->batch * call->tokens * call->heads;
    const size_t keys = min_size(call->keys.first.rows, call->window + call->tokens); /* the most that a block sees */
    const size_t shares_wanted = call->tokens <= 16 ? max_size(1, TASKS_WANTED / tasks) : 1;
    job.share_keys = max_size(LEAST_KEY_SHARE, round_up(ceil_div(keys, shares_wanted), KEY_BLOCK));
    job.shares = ceil_div(keys, job.share_keys);
    job.query_stride = round_up(call->keys.first.cols, MZ_GROUP) + 16;
    job.sum_stride = round_up(call->values.first.cols, MZ_STRIP);
    job.space_bytes = sizeof(attention_space) + QUERY_BLOCK * (job.query_stride + job.sum_stride) * sizeof(float);
    const size_t partial_floats = job.shares > 1 ? queries * job.shares * (job.sum_stride + 2) : 0;
    job.spaces = host->reserve(host, host->threads * job.space_bytes + partial_floats * sizeof(float));
    if (!job.spaces) return MZ_NO_MEMORY;
    job.partials = (float *)(job.spaces + host->threads * job.space_bytes);
    host->run(host, attention_task, &job, tasks * job.shares);
    if (job.shares > 1) run_light(host, merge_task, &job, queries, partial_floats);
    return MZ_OK;
}
