/* Causal grouped-query attention with a running softmax: the score matrix is never stored.

   A "query" is one head of one token. Queries that share a key head go through together, so the cache is read
   once for all of them. This file shares out the work, and attention_block.h does the arithmetic.

   Keys are summed in segments that start at fixed positions, and the segments are then added in order. So a query
   gets the same bits whether one task or many go through its keys, and whatever other tokens are in the pass. */
#pragma once
#include "attention_block.h"
#include "sequences.h"

enum {
    SHARED_TOKENS = 16,   /* up to here, as in decode, each segment of a sequence may be a task of its own, */
    TASKS_WANTED = 128,   /* unless there are so many tasks already */
    SHORT_KEY_BLOCK = 32, /* for one tile of queries, so that converted keys stay in L1 */
    ROUNDING_WIDTH = 64,  /* narrower heads spend their time on the softmax */
};

/* The first 64 segments have 256 keys. Each later 32 are twice as long, which bounds the partial sums. */
enum { SEGMENT_BITS = 8, LEVEL_BITS = 5 };

INLINE size_t segment_of(size_t key) {
    const size_t level = 31 - __builtin_clz((uint32_t)(key >> (SEGMENT_BITS + LEVEL_BITS)) | 1);
    return (key >> (SEGMENT_BITS + level)) + (level << LEVEL_BITS);
}

INLINE size_t segment_start(size_t segment) {
    const size_t level = max_size(segment >> LEVEL_BITS, 1) - 1;
    return (segment - (level << LEVEL_BITS)) << (SEGMENT_BITS + level);
}

#define LOG2_E 1.44269504f

/* Tokens that read the same keys: a sequence's, or a single one with its own selection or entries. */
typedef struct {
    const mz_sequence *keys, *values, *entries;
    size_t start, count;
    /* With entries, a token's places are its `recent` keys, then from `first_entry` on its entries. That is a whole
       number of blocks, since the two states may differ in format. */
    size_t recent, first_entry, places;
    size_t blocks, shares; /* with more than one share, each is a segment, */
    size_t first_segment;  /* from this one on */
    size_t first_task, first_partial;
} attention_part;

typedef struct {
    const mz_attention *call;
    size_t group, sum_stride, space_bytes, part_count;
    attention_part *parts;
    float *partials; /* with several shares, one for each query and share */
    uint8_t *spaces;
} attention_job;

INLINE int lists_keys(const mz_attention *call) { return call->selection || call->entries; }

INLINE size_t window_start(size_t end, size_t window) { return end > window ? end - window : 0; }

/* A partial result is a query's largest score, its total and its sums, over some of its keys. */
INLINE size_t partial_floats(const attention_job *job) { return job->sum_stride + 2; }

INLINE float *partial(const attention_job *job, const attention_part *part, size_t query, size_t share) {
    const size_t own = query - part->start * job->call->heads;
    return job->partials + (part->first_partial + own * part->shares + share) * partial_floats(job);
}

/* Adds the next segment's result to a partial one, which it replaces if it `is_first`. */
INLINE void add_segment(const attention_job *job, float *kept, int is_first, float largest, float total,
                        const float *sums) {
    if (is_first) {
        kept[0] = largest, kept[1] = total;
        for (size_t c = 0; c < job->sum_stride; c += LANES) vf_store(kept + 2 + c, vf_load(sums + c));
        return;
    }
    const vf top = vf_max(vf_set(kept[0]), vf_set(largest));
    const vf old_fade = vf_power_of_two(kept[0] - top), fade = vf_power_of_two(largest - top);
    kept[0] = top[0], kept[1] = kept[1] * old_fade[0] + total * fade[0];
    for (size_t c = 0; c < job->sum_stride; c += LANES)
        vf_store(kept + 2 + c, vf_fma(vf_load(sums + c), fade, vf_load(kept + 2 + c) * old_fade));
}

INLINE void store_output(const mz_attention *call, size_t query, const float *kept) {
    const size_t width = call->value_width;
    float total = kept[1];
    if (call->sinks) { /* a key with no value. One that outweighs the others by 2^126 leaves nothing of them */
        const vf sink = vf_max(vf_set(-__FLT_MAX__), vf_set(call->sinks[query % call->heads] * LOG2_E));
        total += weight_of(0, vf_min(vf_set(kept[0] + 126), sink), vf_set(kept[0]))[0];
    }
    const float inverse = total == 0 ? 0 : 1 / total; /* a selection may be empty */
    for (size_t c = 0; c < width; c += LANES)
        vf_store_upto(call->out + query * width + c, vf_load(kept + 2 + c) * inverse, width - c);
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
    space->partials = space->values + (KEY_BLOCK + 1) * job->sum_stride;
    return space;
}

/* The last query is repeated to fill a vector. */
INLINE void load_queries(const int rounded, const attention_job *job, const attention_work *work,
                         attention_space *space) {
    const mz_attention *call = job->call;
    for (size_t i = 0; i < round_up(work->count, VECTOR_QUERIES); i++) {
        const size_t place = query_place(job, work->part, work->kv_head, work->first + min_size(i, work->count - 1));
        const size_t end = position_of(work->part->keys, quotient(place, call->heads)) + 1;
        place_query(rounded, space, i, call->queries + place * call->width, call->scale * LOG2_E);
        for (size_t lane = i * QUAD; lane < (i + 1) * QUAD; lane++) {
            space->starts[lane] = (int32_t)max_size(work->origin, window_start(end, call->window));
            space->ends[lane] = (int32_t)end;
        }
    }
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

INLINE block_rows held_block(const mz_matrix *held, size_t row, size_t depth, size_t next_depth) {
    const uint8_t *data = held->data + row * held->row_bytes;
    return (block_rows){data, held->row_bytes, SUM_STRIP * float_bytes(held->format), data + depth * held->row_bytes,
                        next_depth * held->row_bytes};
}

/* The keys from `start` to `stop`, of those up to `end`. Without a list, a key's number is its position. */
INLINE void attend_segment(const int rounded, const mz_attention *call, const attention_work *work,
                           attention_space *space, size_t start, size_t stop, size_t end) {
    const mz_matrix keys = work->keys, values = work->values;
    const size_t block = work->count <= QUERY_TILE ? SHORT_KEY_BLOCK : KEY_BLOCK;
    const int listed = lists_keys(call);
    /* One tile of queries would not reuse a converted block, so the float32 form widens the cache as it goes. */
    const int in_place = !rounded && work->count <= QUERY_TILE && keys.format == MZ_FLOAT16 &&
                         values.format == MZ_FLOAT16 && space->words == call->width &&
                         space->sum_stride == call->value_width;
    for (size_t lane = 0; lane < work->count * QUAD; lane += LANES)
        vf_store(space->largest + lane, vf_set(NO_SCORE)), vf_store(space->totals + lane, vf_set(0));
    for (size_t i = 0; i < work->count * space->sum_stride; i += LANES) vf_store(space->sums + i, vf_set(0));
    for (size_t key = start; key < stop; key += block) {
        size_t depth = min_size(block, stop - key);
        block_rows k = {.ahead = keys.data}, v = k;
        mz_format format = keys.format;
        if (listed) {
            depth = list_keys(call, work, key, depth, space, &format);
            if (!depth) continue;
        } else {
            /* A step may start before the keys that are held. No query sees those, and the first row stands for them.
             */
            const size_t missing = work->origin - min_size(key, work->origin), row = key + missing - work->origin;
            const size_t next_depth = min_size(block, end - key - depth);
            k = held_block(&keys, row, depth - missing, next_depth);
            v = held_block(&values, row, depth - missing, next_depth);
            if (keys.data == values.data) v.ahead_bytes = k.ahead_bytes /= 2, v.ahead += k.ahead_bytes;
            if (in_place && !missing && depth % KEY_STEP == 0) {
                attend_block(MZ_FLOAT16, space, (int32_t)key, depth, k, v);
                continue;
            }
            for (size_t i = 0; i < depth; i++) {
                space->key_rows[i] = skip_rows(k, max_size(i, missing) - missing).data;
                space->value_rows[i] = skip_rows(v, max_size(i, missing) - missing).data;
            }
        }
        convert_block(rounded, space, format, listed ? format : values.format, depth, &k, &v);
        attend_block(rounded ? MZ_BFLOAT16 : MZ_FLOAT32, space, listed ? 0 : (int32_t)key, depth, k, v);
    }
}

/* After the last segment of a query that has no other share, also gives its output. */
static void keep_segment(const attention_job *job, const attention_work *work, const attention_space *space,
                         int is_first, int is_last) {
    const int is_shared = work->part->shares > 1;
    for (size_t i = 0; i < work->count; i++) {
        const size_t place = is_last ? query_place(job, work->part, work->kv_head, work->first + i) : 0;
        const float *totals = space->totals + i * QUAD;
        float *kept =
            is_shared ? partial(job, work->part, place, work->share) : space->partials + i * partial_floats(job);
        add_segment(job, kept, is_first, space->largest[i * QUAD], (totals[0] + totals[1]) + (totals[2] + totals[3]),
                    space->sums + i * job->sum_stride);
        if (is_last && !is_shared) store_output(job->call, place, kept);
    }
}

INLINE void attend_share(const int rounded, const attention_job *job, const attention_work *work, int thread) {
    const attention_part *part = work->part;
    attention_space *space = open_space(rounded, job, thread, work->count);
    load_queries(rounded, job, work, space);
    const int listed = lists_keys(job->call);
    const size_t start = listed ? 0 : space->starts[0] / key_padding(rounded) * key_padding(rounded);
    const size_t end = listed ? part->places : (size_t)space->ends[(work->count - 1) * QUAD];
    const size_t first = part->shares > 1 ? part->first_segment + work->share : segment_of(start);
    const size_t last = part->shares > 1 ? first : segment_of(max_size(end, 1) - 1);
    for (size_t segment = first; segment <= last; segment++) {
        attend_segment(rounded, job->call, work, space, max_size(start, segment_start(segment)),
                       min_size(end, segment_start(segment + 1)), end);
        keep_segment(job, work, space, segment == first, segment == last);
    }
}

/* A float32 cache was chosen for its precision, so it keeps float32 arithmetic too. */
INLINE int rounds_to_bf16(const attention_job *job, const attention_part *part) {
#ifdef HAS_TILES /* Intel's vectors gain nothing from the rounding */
    if (part->keys->count < TILE_TOKENS) return 0;
#endif
    return CAN_ROUND && !job->call->exact && job->call->width >= ROUNDING_WIDTH &&
           part->keys->held.format != MZ_FLOAT32 && part->values->held.format != MZ_FLOAT32 &&
           !(part->entries && part->entries->held.format == MZ_FLOAT32);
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
        open_tiles();
        attend_share(1, job, &work, thread);
        close_tiles();
#else
        attend_share(1, job, &work, thread);
#endif
    } else {
        attend_share(0, job, &work, thread);
    }
}

static void merge_task(const void *context, size_t query, int thread) {
    const attention_job *job = context;
    const mz_attention *call = job->call;
    const size_t token = query / call->heads;
    const attention_part *part = job->parts + (lists_keys(call) ? token : sequence_index(call->keys, token));
    (void)thread;
    if (part->shares == 1) return;
    float *kept = partial(job, part, query, 0);
    for (size_t share = 1; share < part->shares; share++) {
        const float *next = kept + share * partial_floats(job);
        add_segment(job, kept, 0, next[0], next[1], next + 2);
    }
    store_output(call, query, kept);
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
        const size_t past = part.keys->past, end = lists_keys(call) ? max_size(part.places, 1) : past + part.count;
        part.first_segment = lists_keys(call) ? 0 : segment_of(window_start(past + 1, call->window));
        const int is_shared = part.count <= SHARED_TOKENS && tasks * job->part_count < TASKS_WANTED;
        part.shares = is_shared ? segment_of(end - 1) + 1 - part.first_segment : 1;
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
    job->partials = carve(memory, partials * partial_floats(job) * sizeof(float));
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
    const size_t partial_bytes = QUERY_BLOCK * partial_floats(&job) * sizeof(float);
    job.space_bytes = round_up(sizeof(attention_space) + (QUERY_BLOCK + KEY_BLOCK + 1) * row_bytes + partial_bytes, 64);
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
