/* Causal grouped-query attention with a running softmax: the score matrix is never stored.

   A "query" is one head of one token. Queries that share a key head go through together, so the cache is read
   once for all of them. The keys are an ordinary float matrix, and the values are already an expanded slice. */
#pragma once
#include "matmul_float.h"
#include "sequences.h"

enum { QUERY_BLOCK = 96, KEY_BLOCK = SLICE / 2, SCORE_STRIDE = KEY_BLOCK + 16 };
/* With few queries, as in decode, the keys are shared out too. The shares depend on the sizes alone. */
enum { TASKS_WANTED = 128, LEAST_KEY_SHARE = 2 * KEY_BLOCK };

typedef struct {
    _Alignas(64) float slice[SLICE * MZ_STRIP];
    float scores[QUERY_BLOCK * SCORE_STRIDE];
    float largest[QUERY_BLOCK], total[QUERY_BLOCK];
    const void *queries[QUERY_BLOCK], *score_rows[QUERY_BLOCK];
    _Alignas(64) float rows[]; /* QUERY_BLOCK scaled queries, as many sums of values, and KEY_BLOCK selected keys */
} attention_space;

/* Tokens that read the same keys: a sequence's, or a single one with its own selection. */
typedef struct {
    const mz_sequence *keys, *values;
    size_t start, count;
    size_t blocks, shares, share_keys;
    size_t first_task, first_partial;
} attention_part;

typedef struct {
    const mz_attention *call;
    size_t group, query_stride, sum_stride, space_bytes, part_count;
    attention_part *parts;
    float *partials; /* with several shares, for each query and share: its largest score, its total and its sums */
    uint8_t *spaces;
} attention_job;

/* Turns one query's scores for keys [from, to) of a block into weights, and zeroes the others. */
INLINE void softmax_step(attention_space *space, size_t query, size_t depth, int32_t from, int32_t to, float *sums,
                         size_t sum_width) {
    float *scores = space->scores + query * SCORE_STRIDE;
    vf largest = vf_set(space->largest[query]), total = vf_set(0);
    for (size_t k = 0; k < depth; k += LANES) {
        const vi key = vi_lane_index() + (int32_t)k;
        const vi visible = (key >= from) & (key < to);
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

INLINE float *partial(const attention_job *job, const attention_part *part, size_t query, size_t share) {
    const size_t own = query - part->start * job->call->heads;
    return job->partials + (part->first_partial + own * part->shares + share) * (job->sum_stride + 2);
}

INLINE void store_output(const mz_attention *call, size_t query, const float *sums, float total) {
    const size_t width = call->value_width;
    const float inverse = total == 0 ? 0 : 1 / total; /* a selection may be empty */
    for (size_t c = 0; c < width; c += LANES)
        vf_store_upto(call->out + query * width + c, vf_load(sums + c) * inverse, width - c);
}

INLINE const attention_part *part_of_task(const attention_job *job, size_t task) {
    size_t low = 0;
    for (size_t high = job->part_count; high - low > 1;) {
        const size_t middle = (low + high) / 2;
        if (job->parts[middle].first_task <= task) low = middle;
        else high = middle;
    }
    return job->parts + low;
}

INLINE mz_matrix rows_from(const mz_sequence *sequence, size_t head, size_t position) {
    mz_matrix rows = stack_item(&sequence->held, head);
    rows.data += (position - sequence->first) * rows.row_bytes;
    rows.rows -= position - sequence->first;
    return rows;
}

/* Copies the rows that `count` places of a selection name. Places that name no held token are passed over. */
static mz_matrix gather_keys(const mz_matrix *keys, const mz_sequence *sequence, const int32_t *places, size_t count,
                             uint8_t *out) {
    const size_t bytes = keys->cols * float_bytes(keys->format), origin = sequence->padding + sequence->first;
    mz_matrix gathered = {
        .format = keys->format, .cols = keys->cols, .data = out, .row_bytes = round_up(bytes, sizeof(vi))};
    for (size_t place = 0; place < count; place++) {
        const size_t row = (size_t)places[place] - origin; /* wraps around if it is too low */
        if (row >= keys->rows) continue;
        if (place + 2 < count) prefetch(float_row(keys, (size_t)places[place + 2] - origin), bytes);
        const uint8_t *key = float_row(keys, row);
        uint8_t *copy = out + gathered.rows++ * gathered.row_bytes;
        for (size_t i = 0; i < bytes; i += sizeof(vi))
            vf_store(copy + i, (vf)(i + sizeof(vi) <= bytes ? vi_load(key + i) : vi_load_bytes(key + i, bytes - i)));
    }
    return gathered;
}

/* `count` queries by `depth` keys from `key` on. Query i sees the keys before ends[i]; without `ends`, all. */
static void attend_block(const attention_job *job, attention_space *space, size_t count, const mz_matrix *keys,
                         const mz_matrix *values, size_t key, size_t depth, const size_t *ends) {
    float *sums = space->rows + QUERY_BLOCK * job->query_stride;
    for (size_t k = 0; k < depth; k += MZ_STRIP)
        multiply_float(keys, key + k, space->queries, count, space->scores + k, SCORE_STRIDE, space->slice,
                       float_row(values, key + k));
    for (size_t i = 0; i < count; i++) {
        const int32_t from = ends ? place_in_block(window_start(ends[i], job->call->window), key) : 0;
        const int32_t to = ends ? place_in_block(ends[i], key) : (int32_t)depth;
        softmax_step(space, i, depth, from, to, sums + i * job->sum_stride, job->sum_stride);
    }
    const size_t strips = job->sum_stride / MZ_STRIP;
    const size_t ahead_bytes = depth * keys->cols * float_bytes(keys->format) / strips;
    for (size_t strip = 0; strip < strips; strip++) {
        expand_rows(values, key, strip * MZ_STRIP, depth, space->slice);
        multiply_slice(space->slice, depth, space->score_rows, count, 0, 1, sums + strip * MZ_STRIP, job->sum_stride,
                       float_row(keys, key + KEY_BLOCK) + strip * ahead_bytes, ahead_bytes);
    }
}

/* One block of a part's queries of one key head, by one share of the keys. */
static void attention_task(const void *context, size_t index, int thread) {
    const attention_job *job = context;
    const mz_attention *call = job->call;
    const attention_part *part = part_of_task(job, index);
    attention_space *space = (attention_space *)(job->spaces + thread * job->space_bytes);
    const size_t task = (index - part->first_task) / part->shares, share = (index - part->first_task) % part->shares;
    const size_t kv_head = task / part->blocks, first = task % part->blocks * QUERY_BLOCK;
    const size_t count = min_size(QUERY_BLOCK, part->count * job->group - first);
    const size_t origin = max_size(part->keys->first, part->values->first); /* two windows slide one at a time */
    const mz_matrix keys = rows_from(part->keys, kv_head, origin), values = rows_from(part->values, kv_head, origin);
    float *sums = space->rows + QUERY_BLOCK * job->query_stride;

    size_t places[QUERY_BLOCK], ends[QUERY_BLOCK]; /* a query's row in the input, and the end of the keys it sees */
    for (size_t i = 0; i < count; i++) {
        const size_t token = part->start + (first + i) / job->group;
        const size_t head = kv_head * job->group + (first + i) % job->group;
        places[i] = token * call->heads + head;
        ends[i] = position_of(part->keys, token) + 1 - origin;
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

    const size_t start = (call->selection ? 0 : window_start(ends[0], call->window)) + share * part->share_keys;
    const size_t stop = min_size(call->selection ? call->places : ends[count - 1], start + part->share_keys);
    for (size_t key = start; key < stop; key += KEY_BLOCK) {
        const size_t depth = min_size(KEY_BLOCK, stop - key);
        if (!call->selection) {
            attend_block(job, space, count, &keys, &values, key, depth, ends);
            continue;
        }
        const mz_matrix selected = gather_keys(&keys, part->keys, call->selection + part->start * call->places + key,
                                               depth, (uint8_t *)(sums + QUERY_BLOCK * job->sum_stride));
        if (selected.rows) attend_block(job, space, count, &selected, &selected, 0, selected.rows, NULL);
    }

    for (size_t i = 0; i < count; i++) {
        if (part->shares == 1) {
            store_output(call, places[i], sums + i * job->sum_stride, space->total[i]);
            continue;
        }
        float *kept = partial(job, part, places[i], share);
        kept[0] = space->largest[i], kept[1] = space->total[i];
        for (size_t c = 0; c < job->sum_stride; c += LANES)
            vf_store(kept + 2 + c, vf_load(sums + i * job->sum_stride + c));
    }
}

static void merge_task(const void *context, size_t query, int thread) {
    const attention_job *job = context;
    const mz_attention *call = job->call;
    const size_t token = query / call->heads;
    const attention_part *part = job->parts + (call->selection ? token : sequence_index(call->keys, token));
    (void)thread;
    if (part->shares == 1) return;
    float *sums = partial(job, part, query, 0) + 2, largest = sums[-2], total = 0;
    for (size_t share = 1; share < part->shares; share++)
        if (partial(job, part, query, share)[0] > largest) largest = partial(job, part, query, share)[0];
    for (size_t share = 0; share < part->shares; share++) {
        const float *kept = partial(job, part, query, share);
        const vf fade = vf_exp(vf_set(kept[0] - largest));
        total += kept[1] * fade[0];
        for (size_t c = 0; c < job->sum_stride; c += LANES)
            vf_store(sums + c, vf_fma(vf_load(kept + 2 + c), fade, share ? vf_load(sums + c) : vf_set(0)));
    }
    store_output(call, query, sums, total);
}

/* Lays the parts out in job->parts, if there is memory for them yet. Returns where one more part would start. */
static attention_part plan_attention(const attention_job *job) {
    const mz_attention *call = job->call;
    attention_part part = {0};
    for (size_t index = 0; index < job->part_count; index++) {
        const size_t sequence = call->selection ? sequence_index(call->keys, index) : index;
        part.keys = call->keys->sequences + sequence;
        part.values = call->values->sequences + sequence;
        part.count = call->selection ? 1 : part.keys->count;
        part.blocks = ceil_div(part.count * job->group, QUERY_BLOCK);
        const size_t tasks = call->kv_heads * part.blocks;
        /* the most that a block sees */
        const size_t keys = call->selection ? call->places : min_size(part.keys->held.rows, call->window + part.count);
        const size_t shares_wanted = part.count <= 16 ? max_size(1, TASKS_WANTED / (tasks * job->part_count)) : 1;
        part.share_keys = max_size(LEAST_KEY_SHARE, round_up(ceil_div(keys, shares_wanted), KEY_BLOCK));
        part.shares = ceil_div(keys, part.share_keys);
        if (job->parts) job->parts[index] = part;
        part.start += part.count;
        part.first_task += tasks * part.shares;
        part.first_partial += part.shares > 1 ? part.count * call->heads * part.shares : 0;
    }
    return part;
}

static void carve_attention(attention_job *job, arena *memory, int threads, size_t partials) {
    job->spaces = carve(memory, threads * job->space_bytes);
    job->parts = carve(memory, job->part_count * sizeof(attention_part));
    job->partials = carve(memory, partials * (job->sum_stride + 2) * sizeof(float));
}

static mz_status attention(mz_host *host, const mz_attention *call) {
    if (!same_sequences(call->keys, call->values)) return MZ_BAD_STATE;
    attention_job job = {.call = call, .group = call->heads / call->kv_heads};
    job.part_count = call->selection ? call->keys->tokens : call->keys->count;
    job.query_stride = round_up(call->width, MZ_GROUP) + 16;
    job.sum_stride = round_up(call->value_width, MZ_STRIP);
    const size_t selected = call->selection ? KEY_BLOCK * job.query_stride : 0;
    job.space_bytes =
        sizeof(attention_space) + (QUERY_BLOCK * (job.query_stride + job.sum_stride) + selected) * sizeof(float);
    const attention_part end = plan_attention(&job);
    arena memory = {0};
    carve_attention(&job, &memory, host->threads, end.first_partial);
    if (!reserve_counted(host, &memory)) return MZ_NO_MEMORY;
    carve_attention(&job, &memory, host->threads, end.first_partial);
    plan_attention(&job);
    host->run(host, attention_task, &job, end.first_task);
    if (end.first_partial)
        run_light(host, merge_task, &job, end.start * call->heads, end.first_partial * job.sum_stride);
    return MZ_OK;
}
