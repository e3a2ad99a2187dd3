/* Causal grouped-query attention with a running softmax: the score matrix is never stored.

   A "query" is one head of one token. Queries that share a key head go through together, so the cache is read
   once for all of them. This file shares out the work, and attention_block.h does the arithmetic. */
#pragma once
#include "attention_block.h"
#include "sequences.h"

/* With few queries, as in decode, the keys are shared out too. The shares depend on the sizes alone. */
enum { TASKS_WANTED = 128, LEAST_KEY_SHARE = 256 };
enum {
    SHORT_KEY_BLOCK = 32, /* for one tile of queries, so that converted keys stay in L1 */
    ROUNDING_QUERIES = 5, /* to a key head; fewer wait for memory even in float32 */
    ROUNDING_WIDTH = 64,  /* narrower heads spend their time on the softmax */
};

#define LOG2_E 1.44269504f

/* Tokens that read the same keys: a sequence's, or a single one with its own selection or entries. */
typedef struct {
    const mz_sequence *keys, *values, *entries;
    size_t start, count;
    /* With entries, a token's places are its `recent` keys, then from `first_entry` on its entries. That is a whole
       number of blocks, since the two states may differ in format. */
    size_t recent, first_entry, places;
    size_t blocks, shares, share_keys;
    size_t first_task, first_partial;
} attention_part;

typedef struct {
    const mz_attention *call;
    size_t group, sum_stride, space_bytes, part_count;
    attention_part *parts;
    float *partials; /* with several shares, for each query and share: its largest score, its total and its sums */
    uint8_t *spaces;
} attention_job;

INLINE int lists_keys(const mz_attention *call) { return call->selection || call->entries; }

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

/* The row in the input of a part's index-th query of one key head. */
INLINE size_t query_place(const attention_job *job, const attention_part *part, size_t kv_head, size_t index) {
    const size_t token = quotient(index, job->group);
    return (part->start + token) * job->call->heads + kv_head * job->group + index - token * job->group;
}

/* The queries of one task, and the keys that it shows them. */
typedef struct {
    const attention_part *part;
    size_t kv_head, first, count, share;
    size_t origin; /* the position of the first row of both matrices */
    mz_matrix keys, values;
} attention_work;

INLINE attention_space *open_space(const int rounded, const attention_job *job, int thread, size_t count) {
    attention_space *space = (attention_space *)(job->spaces + thread * job->space_bytes);
    space->count = count, space->width = job->call->width, space->value_width = job->call->value_width;
    space->words = round_up(ceil_div(space->width, word_values(rounded)), LANES);
    space->sum_stride = job->sum_stride;
    space->queries = (float *)(space + 1);
    space->sums = space->queries + round_up(count, ROUNDS_ON_TILES ? 16 : VECTOR_QUERIES) * space->words;
    space->keys = space->sums + count * job->sum_stride;
    space->values = space->keys + KEY_BLOCK * space->words;
    return space;
}

/* The last query is repeated to fill a vector. */
INLINE void load_queries(const int rounded, const attention_job *job, const attention_work *work,
                         attention_space *space) {
    const mz_attention *call = job->call;
    for (size_t i = 0; i < round_up(work->count, VECTOR_QUERIES); i++) {
        const size_t place = query_place(job, work->part, work->kv_head, work->first + min_size(i, work->count - 1));
        const size_t token = quotient(place, call->heads), head = place - token * call->heads;
        const size_t end = position_of(work->part->keys, token) + 1 - work->origin;
        place_query(rounded, space, i, call->queries + place * call->width, call->scale * LOG2_E);
        /* A sink is a key with no value that has already been seen. Without one, start low but finite. */
        const float sink = work->share == 0 && call->sinks ? call->sinks[head] * LOG2_E : MINUS_INFINITY;
        for (size_t lane = i * QUAD; lane < (i + 1) * QUAD; lane++) {
            space->largest[lane] = sink == MINUS_INFINITY ? -__FLT_MAX__ : sink;
            space->totals[lane] = sink == MINUS_INFINITY ? 0 : 1.f / QUAD;
            space->starts[lane] = (int32_t)window_start(end, call->window);
            space->ends[lane] = (int32_t)end;
        }
    }
    for (size_t i = 0; i < work->count * job->sum_stride; i += LANES) vf_store(space->sums + i, vf_set(0));
}

/* Lists the rows that places `first` to `end` name, which every query sees. Without `names`, a place names itself.
   Row 0 has the name `origin`. Returns how many there are: places that name no row are passed over. */
static size_t list_rows(const mz_matrix *held, const int32_t *names, size_t origin, size_t first, size_t end,
                        attention_space *space) {
    size_t depth = 0;
    for (size_t place = first; place < end; place++) {
        const size_t row = (names ? (size_t)names[place] : place) - origin; /* wraps around if it is too low */
        if (row >= held->rows) continue;
        space->key_rows[depth] = space->value_rows[depth] = float_row(held, row);
        prefetch(space->key_rows[depth++], held->row_bytes);
    }
    for (size_t lane = 0; lane < round_up(space->count * QUAD, LANES); lane++)
        space->starts[lane] = 0, space->ends[lane] = (int32_t)depth;
    return depth;
}

/* The same for `count` of a single token's places, from `place` on. Also gives the format of those rows. */
static size_t list_keys(const mz_attention *call, const attention_work *work, size_t place, size_t count,
                        attention_space *space, mz_format *format) {
    const attention_part *part = work->part;
    const int32_t *selection = call->selection ? call->selection + part->start * call->places : NULL;
    mz_matrix held = work->keys;
    *format = held.format;
    if (!call->entries)
        return list_rows(&held, selection, part->keys->padding + work->origin, place, place + count, space);
    if (place < part->first_entry) {
        held.rows = position_of(part->keys, part->start) + 1 - work->origin;
        const size_t first = held.rows - part->recent + place;
        return list_rows(&held, NULL, 0, first, first + count, space);
    }
    held = rows_from(part->entries, work->kv_head, 0);
    held.rows = finished_rows(call->entries, part->entries, part->start);
    *format = held.format;
    return list_rows(&held, selection, 0, place - part->first_entry, place - part->first_entry + count, space);
}

INLINE block_rows held_block(const mz_matrix *held, size_t key, size_t depth, size_t next_depth) {
    const uint8_t *data = held->data + key * held->row_bytes;
    return (block_rows){data, held->row_bytes, SUM_STRIP * float_bytes(held->format), data + depth * held->row_bytes,
                        next_depth * held->row_bytes};
}

INLINE void attend_share(const int rounded, const attention_job *job, const attention_work *work, int thread) {
    const mz_attention *call = job->call;
    const attention_part *part = work->part;
    const mz_matrix keys = work->keys, values = work->values;
    attention_space *space = open_space(rounded, job, thread, work->count);
    load_queries(rounded, job, work, space);
    const size_t block = work->count <= QUERY_TILE ? SHORT_KEY_BLOCK : KEY_BLOCK;
    const int listed = lists_keys(call);
    const size_t start = (listed ? 0 : space->starts[0]) + work->share * part->share_keys;
    const size_t end = listed ? part->places : (size_t)space->ends[(work->count - 1) * QUAD];
    const size_t stop = min_size(end, start + part->share_keys);
    /* One tile of queries would not reuse a converted block, so the float32 form widens the cache as it goes. */
    const int in_place = !rounded && work->count <= QUERY_TILE && keys.format == MZ_FLOAT16 &&
                         values.format == MZ_FLOAT16 && space->words == call->width &&
                         space->sum_stride == call->value_width;
    for (size_t key = start; key < stop; key += block) {
        size_t depth = min_size(block, stop - key);
        block_rows k = {.ahead = keys.data}, v = k;
        mz_format format = keys.format;
        if (listed) {
            depth = list_keys(call, work, key, depth, space, &format);
            if (!depth) continue;
        } else {
            const size_t next_depth = min_size(block, stop - key - depth);
            k = held_block(&keys, key, depth, next_depth), v = held_block(&values, key, depth, next_depth);
            if (keys.data == values.data) v.ahead_bytes = k.ahead_bytes /= 2, v.ahead += k.ahead_bytes;
            if (in_place && depth % KEY_STEP == 0) {
                attend_block(MZ_FLOAT16, space, (int32_t)key, depth, k, v);
                continue;
            }
            for (size_t i = 0; i < depth; i++)
                space->key_rows[i] = skip_rows(k, i).data, space->value_rows[i] = skip_rows(v, i).data;
        }
        convert_block(rounded, space, format, listed ? format : values.format, depth, &k, &v);
        attend_block(rounded ? MZ_BFLOAT16 : MZ_FLOAT32, space, listed ? 0 : (int32_t)key, depth, k, v);
    }
}

static void finish_share(const attention_job *job, const attention_work *work, const attention_space *space) {
    for (size_t i = 0; i < work->count; i++) {
        const size_t place = query_place(job, work->part, work->kv_head, work->first + i);
        const float *sums = space->sums + i * job->sum_stride, *totals = space->totals + i * QUAD;
        const float total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
        if (work->part->shares == 1) {
            store_output(job->call, place, sums, total);
            continue;
        }
        float *kept = partial(job, work->part, place, work->share);
        kept[0] = space->largest[i * QUAD], kept[1] = total;
        for (size_t c = 0; c < job->sum_stride; c += LANES) vf_store(kept + 2 + c, vf_load(sums + c));
    }
}

/* A float32 cache was chosen for its precision, so it keeps float32 arithmetic too. */
INLINE int rounds_to_bf16(const attention_job *job, const attention_part *part) {
#ifdef HAS_TILES /* Intel's vectors gain nothing from the rounding */
    if (part->keys->count < TILE_TOKENS) return 0;
#endif
    return CAN_ROUND && !job->call->exact && job->call->width >= ROUNDING_WIDTH &&
           part->count * job->group >= ROUNDING_QUERIES && part->keys->held.format != MZ_FLOAT32 &&
           part->values->held.format != MZ_FLOAT32 && !(part->entries && part->entries->held.format == MZ_FLOAT32);
}

/* One block of a part's queries of one key head, by one share of the keys. Later blocks see more, and go first. */
static void attention_task(const void *context, size_t index, int thread) {
    const attention_job *job = context;
    const attention_part *part = part_of_task(job, index);
    const size_t task = (index - part->first_task) / part->shares;
    attention_work work = {.part = part, .kv_head = task / part->blocks};
    work.share = (index - part->first_task) % part->shares;
    work.first = (part->blocks - 1 - task % part->blocks) * QUERY_BLOCK;
    work.count = min_size(QUERY_BLOCK, part->count * job->group - work.first);
    work.origin = max_size(part->keys->first, part->values->first); /* two windows slide one at a time */
    work.keys = rows_from(part->keys, work.kv_head, work.origin);
    work.values = rows_from(part->values, work.kv_head, work.origin);
    if (rounds_to_bf16(job, part)) {
#ifdef HAS_TILES
        open_tiles(TILE_ROW_BYTES);
        attend_share(1, job, &work, thread);
        close_tiles();
#else
        attend_share(1, job, &work, thread);
#endif
    } else {
        attend_share(0, job, &work, thread);
    }
    finish_share(job, &work, (const attention_space *)(job->spaces + thread * job->space_bytes));
}

static void merge_task(const void *context, size_t query, int thread) {
    const attention_job *job = context;
    const mz_attention *call = job->call;
    const size_t token = query / call->heads;
    const attention_part *part = job->parts + (lists_keys(call) ? token : sequence_index(call->keys, token));
    (void)thread;
    if (part->shares == 1) return;
    float *sums = partial(job, part, query, 0) + 2, largest = sums[-2], total = 0;
    for (size_t share = 1; share < part->shares; share++)
        if (partial(job, part, query, share)[0] > largest) largest = partial(job, part, query, share)[0];
    for (size_t share = 0; share < part->shares; share++) {
        const float *kept = partial(job, part, query, share);
        const vf fade = vf_exp2(0, vf_set(kept[0] - largest));
        total += kept[1] * fade[0];
        for (size_t c = 0; c < job->sum_stride; c += LANES)
            vf_store(sums + c, vf_fma(vf_load(kept + 2 + c), fade, share ? vf_load(sums + c) : vf_set(0)));
    }
    store_output(call, query, sums, total);
}

INLINE void plan_entries(const mz_attention *call, attention_part *part, size_t sequence) {
    const size_t held = position_of(part->keys, part->start) + 1 - part->keys->first;
    part->entries = call->entries->sequences + sequence;
    part->recent = min_size(held, call->window);
    part->first_entry = round_up(part->recent, KEY_BLOCK);
    part->places =
        part->first_entry + (call->selection ? call->places : finished_rows(call->entries, part->entries, part->start));
}

/* Lays the parts out in job->parts, if there is memory for them yet. Returns where one more part would start. */
static attention_part plan_attention(const attention_job *job) {
    const mz_attention *call = job->call;
    attention_part part = {.places = call->places};
    for (size_t index = 0; index < job->part_count; index++) {
        const size_t sequence = lists_keys(call) ? sequence_index(call->keys, index) : index;
        part.keys = call->keys->sequences + sequence;
        part.values = call->values->sequences + sequence;
        part.count = lists_keys(call) ? 1 : part.keys->count;
        if (call->entries) plan_entries(call, &part, sequence);
        part.blocks = ceil_div(part.count * job->group, QUERY_BLOCK);
        const size_t tasks = call->kv_heads * part.blocks;
        /* the most that a block sees */
        const size_t keys = lists_keys(call) ? part.places : min_size(part.keys->held.rows, call->window + part.count);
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
    if (call->entries && !same_sequences(call->keys, call->entries)) return MZ_BAD_STATE;
    for (size_t i = 0; call->entries && i < call->entries->count; i++)
        if (call->entries->sequences[i].first) return MZ_BAD_STATE;
    attention_job job = {.call = call, .group = call->heads / call->kv_heads};
    job.part_count = lists_keys(call) ? call->keys->tokens : call->keys->count;
    job.sum_stride = round_up(call->value_width, SUM_STRIP);
    const size_t row_bytes = (round_up(call->width, LANES) + job.sum_stride) * sizeof(float);
    job.space_bytes = round_up(sizeof(attention_space) + (QUERY_BLOCK + KEY_BLOCK + 1) * row_bytes, 64);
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
