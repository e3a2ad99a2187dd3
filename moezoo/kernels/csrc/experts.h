/* A whole expert block in three phases: prepare each token once; gate, up and activation; down and weighted sum.

   A "choice" is one token sent to one expert. Choices are sorted by expert and cut into batches, so each chosen
   expert is read once. An output belongs to one task, which adds the experts in order of their ids: the thread
   count cannot change a result. */
#pragma once
#include "matmul.h"

enum {
    PASS_TOKENS = 2048, /* bounds the scratch of a long prompt */
    FEW_CHOICES = 128,  /* up to here results are stored, so that tasks are finer and read each matrix in order */
    MOST_SPAN = 8,      /* strips in a down task: they share one read of the hidden rows */
};

typedef struct {
    size_t expert, first, count; /* a run of at most BLOCK sorted choices, and its place in the stacks */
} batch;

typedef struct {
    mz_experts call; /* narrowed to one pass */
    token_rows inputs, hidden;
    size_t *ids;           /* [choices], checked; another thread could change the caller's */
    size_t *cursors;       /* [experts] */
    size_t *choice_tokens; /* [choices] */
    float *choice_weights; /* [choices] */
    float *results;        /* [choices, padded hidden] if there are few, else NULL */
    float *halves;         /* likewise [2, choices, padded inner]: gate and up, by batch and then by strip */
    uint8_t *arrived;      /* [batches, strips]: whether one of the two halves is there */
    batch *batches;
    size_t batch_count, span_rows;
    workspace *spaces;
} experts_job;

static void carve_sorting(experts_job *job, arena *memory, size_t choices) {
    job->ids = carve(memory, choices * sizeof(size_t));
    job->cursors = carve(memory, job->call.experts * sizeof(size_t));
    job->choice_tokens = carve(memory, choices * sizeof(size_t));
    job->choice_weights = carve(memory, choices * sizeof(float));
    job->batches = carve(memory, (job->call.experts + choices / BLOCK) * sizeof(batch));
}

static mz_status sort_choices(experts_job *job) {
    const mz_experts *call = &job->call;
    for (size_t expert = 0; expert < call->experts; expert++) job->cursors[expert] = 0;
    for (size_t i = 0; i < call->tokens * call->top_k; i++) {
        job->ids[i] = (size_t)call->ids[i];
        if (job->ids[i] >= call->experts) return MZ_BAD_EXPERT;
        job->cursors[job->ids[i]]++;
    }
    job->batch_count = 0;
    for (size_t expert = 0, first = 0; expert < call->experts; expert++) {
        const size_t count = job->cursors[expert], parts = ceil_div(count, BLOCK);
        const size_t place = call->places ? (size_t)call->places[expert] : expert;
        if (count && call->places && place >= call->matrices) return MZ_BAD_EXPERT;
        for (size_t part = 0; part < parts; part++) {
            const size_t start = share_start(count, parts, part), end = share_start(count, parts, part + 1);
            job->batches[job->batch_count++] = (batch){place, first + start, end - start};
        }
        job->cursors[expert] = first;
        first += count;
    }
    for (size_t token = 0, i = 0; token < call->tokens; token++)
        for (size_t slot = 0; slot < call->top_k; slot++, i++) {
            const size_t choice = job->cursors[job->ids[i]]++;
            job->choice_tokens[choice] = token;
            job->choice_weights[choice] = call->weights ? call->weights[i] : 1;
        }
    return MZ_OK;
}

INLINE int is_gated(const mz_experts *call) { return call->activation.kind != MZ_RELU2; }

INLINE vf swiglu(mz_activation activation, vf gate, vf up) {
    gate = vf_min(vf_set(activation.limit), gate * activation.gate_scale);
    up = vf_min(vf_set(activation.limit), vf_max(vf_set(-activation.limit), up));
    return gate * vf_sigmoid(gate * activation.alpha) * (up + activation.up_offset);
}

/* The strip at `row` of the index-th batch's expert, for prefetching; after the last batch, the first again. */
INLINE strip_place batch_strip(const experts_job *job, const mz_matrix *stack, size_t index, size_t row) {
    return find_strip(stack, job->batches[index < job->batch_count ? index : 0].expert, row);
}

INLINE strip_place next_strip(const experts_job *job, const mz_matrix *stack, size_t index, size_t row) {
    return row + MZ_STRIP < stack->rows ? batch_strip(job, stack, index, row + MZ_STRIP)
                                        : batch_strip(job, stack, index + 1, 0);
}

INLINE void list_inputs(const experts_job *job, batch work, workspace *space) {
    for (size_t t = 0; t < work.count; t++)
        space->tokens[t] = token_row(&job->inputs, job->choice_tokens[work.first + t]);
}

/* A strip of results is exactly one group of the down projection's input. */
INLINE void put_hidden(const experts_job *job, batch work, size_t row, const float *gates, float *ups) {
    const mz_activation activation = job->call.activation;
    const size_t count = work.count * MZ_STRIP;
    if (activation.kind == MZ_SWIGLU)
        for (size_t i = 0; i < count; i += LANES)
            vf_store(ups + i, swiglu(activation, vf_load(gates + i), vf_load(ups + i)));
    else if (activation.kind == MZ_GEGLU)
        for (size_t i = 0; i < count; i += LANES) vf_store(ups + i, vf_gelu(vf_load(gates + i)) * vf_load(ups + i));
    else
        for (size_t i = 0; i < count; i += LANES) {
            const vf positive = vf_max(vf_set(0), vf_load(ups + i));
            vf_store(ups + i, positive * positive);
        }
    const token_rows hidden = job->hidden;
    for (size_t t = 0; t < work.count; t++) put_group(&hidden, work.first + t, row, ups + t * MZ_STRIP);
}

/* One batch by one strip. */
static void gate_up_task(const void *context, size_t task, int thread) {
    const experts_job *job = context;
    const mz_experts *call = &job->call;
    workspace *space = job->spaces + thread;
    const size_t strips = ceil_div(call->gate.rows, MZ_STRIP), index = quotient(task, strips),
                 row = (task - index * strips) * MZ_STRIP;
    const batch work = job->batches[index];
    const mz_matrix gate = stack_item(&call->gate, work.expert), up = stack_item(&call->up, work.expert);
    list_inputs(job, work, space);
    float *gates = space->products[0], *ups = space->products[1];
    multiply(&gate, row, job->inputs.form, space, work.count, gates, find_strip(&up, 0, row));
    multiply(&up, row, job->inputs.form, space, work.count, ups, next_strip(job, &call->gate, index, row));
    put_hidden(job, work, row, gates, ups);
}

/* The same without a gate. */
static void up_task(const void *context, size_t task, int thread) {
    const experts_job *job = context;
    const mz_experts *call = &job->call;
    workspace *space = job->spaces + thread;
    const size_t strips = ceil_div(call->up.rows, MZ_STRIP), index = quotient(task, strips),
                 row = (task - index * strips) * MZ_STRIP;
    const batch work = job->batches[index];
    const mz_matrix up = stack_item(&call->up, work.expert);
    list_inputs(job, work, space);
    multiply(&up, row, job->inputs.form, space, work.count, space->products[0], next_strip(job, &call->up, index, row));
    put_hidden(job, work, row, NULL, space->products[0]);
}

/* One batch by one strip of gate or of up, so that a thread's run of tasks reads each matrix from end to end.
   Whichever of the two finishes second applies the activation. */
static void half_task(const void *context, size_t task, int thread) {
    const experts_job *job = context;
    const mz_experts *call = &job->call;
    workspace *space = job->spaces + thread;
    const size_t strips = ceil_div(call->gate.rows, MZ_STRIP), matrix = quotient(task, strips), index = matrix / 2,
                 strip = task - matrix * strips, row = strip * MZ_STRIP, is_up = matrix % 2;
    const batch work = job->batches[index];
    const mz_matrix w = stack_item(is_up ? &call->up : &call->gate, work.expert);
    const strip_place next = strip + 1 < strips ? find_strip(&w, 0, row + MZ_STRIP)
                                                : batch_strip(job, is_up ? &call->gate : &call->up, index + is_up, 0);
    list_inputs(job, work, space);
    float *gates = job->halves + 2 * (work.first * strips + strip * work.count) * MZ_STRIP;
    float *ups = gates + work.count * MZ_STRIP;
    multiply(&w, row, job->inputs.form, space, work.count, is_up ? ups : gates, next);
    if (__atomic_exchange_n(job->arrived + index * strips + strip, 1, __ATOMIC_ACQ_REL))
        put_hidden(job, work, row, gates, ups);
}

/* Of the outputs in a task that goes through every batch. */
INLINE size_t span_rows(size_t width, int threads) {
    return MZ_STRIP * min_size(MOST_SPAN, max_size(1, width / MZ_STRIP / (4 * (size_t)threads)));
}

INLINE void clear_span(float *out, size_t tokens, size_t width, size_t start, size_t end) {
    for (size_t token = 0; token < tokens; token++)
        for (size_t i = start; i < end; i += LANES) vf_store_upto(out + token * width + i, vf_set(0), end - i);
}

/* Adds columns [start, end) of a choice's result, weighted, to its token's output. */
INLINE void add_result(const experts_job *job, size_t choice, const float *result, size_t start, size_t end) {
    float *out = job->call.out + job->choice_tokens[choice] * job->call.down.rows;
    const vf weight = vf_set(job->choice_weights[choice]);
    for (size_t i = start; i < end; i += LANES)
        vf_store_upto(out + i, vf_fma(vf_load(result + i - start), weight, vf_load_upto(out + i, end - i)), end - i);
}

/* One span of output columns, through every batch. */
static void down_task(const void *context, size_t task, int thread) {
    const experts_job *job = context;
    const mz_experts *call = &job->call;
    workspace *space = job->spaces + thread;
    const size_t width = call->down.rows, start = task * job->span_rows, end = min_size(start + job->span_rows, width);
    clear_span(job->call.out, job->call.tokens, width, start, end);
    for (size_t index = 0; index < job->batch_count; index++) {
        const batch work = job->batches[index];
        const mz_matrix down = stack_item(&call->down, work.expert);
        for (size_t t = 0; t < work.count; t++) space->tokens[t] = token_row(&job->hidden, work.first + t);
        for (size_t row = start; row < end; row += MZ_STRIP) {
            const size_t next_start = index + 1 < job->batch_count || end == width ? start : end;
            const strip_place next = row + MZ_STRIP < end ? find_strip(&down, 0, row + MZ_STRIP)
                                                          : batch_strip(job, &call->down, index + 1, next_start);
            multiply(&down, row, job->hidden.form, space, work.count, space->products[0], next);
            for (size_t t = 0; t < work.count; t++)
                add_result(job, work.first + t, space->products[0] + t * MZ_STRIP, row, min_size(row + MZ_STRIP, end));
        }
    }
}

/* One batch by one strip. With few tokens, spans of the output alone would be too few to keep many threads busy. */
static void down_strip_task(const void *context, size_t task, int thread) {
    const experts_job *job = context;
    workspace *space = job->spaces + thread;
    const size_t strips = ceil_div(job->call.down.rows, MZ_STRIP), index = quotient(task, strips),
                 row = (task - index * strips) * MZ_STRIP;
    const batch work = job->batches[index];
    const mz_matrix down = stack_item(&job->call.down, work.expert);
    for (size_t t = 0; t < work.count; t++) space->tokens[t] = token_row(&job->hidden, work.first + t);
    multiply(&down, row, job->hidden.form, space, work.count, space->products[0],
             next_strip(job, &job->call.down, index, row));
    for (size_t t = 0; t < work.count; t++)
        UNROLLED (int r = 0; r < MZ_STRIP; r += LANES)
            vf_store(job->results + (work.first + t) * strips * MZ_STRIP + row + r,
                     vf_load(space->products[0] + t * MZ_STRIP + r));
}

static void sum_task(const void *context, size_t task, int thread) {
    const experts_job *job = context;
    const size_t width = job->call.down.rows, start = task * job->span_rows,
                 end = min_size(start + job->span_rows, width);
    (void)thread;
    clear_span(job->call.out, job->call.tokens, width, start, end);
    for (size_t choice = 0; choice < job->call.tokens * job->call.top_k; choice++)
        add_result(job, choice, job->results + choice * round_up(width, MZ_STRIP) + start, start, end);
}

static void carve_experts(experts_job *job, arena *memory, int threads) {
    const mz_experts *call = &job->call;
    const size_t tokens = min_size(call->tokens, PASS_TOKENS), choices = tokens * call->top_k;
    const size_t share = quotient(choices, call->experts);
    token_form form = form_for(&call->up, call->exact, tokens, share);
    if (is_gated(call)) form = common_form(form_for(&call->gate, call->exact, tokens, share), form);
    job->inputs = carve_tokens(memory, call->up.cols, form, tokens);
    job->hidden = carve_tokens(memory, call->down.cols, form_for(&call->down, call->exact, tokens, share), choices);
    carve_sorting(job, memory, choices);
    if (choices <= FEW_CHOICES) {
        const size_t strips = ceil_div(call->up.rows, MZ_STRIP);
        job->results = carve(memory, choices * round_up(call->down.rows, MZ_STRIP) * sizeof(float));
        job->halves = carve(memory, 2 * choices * strips * MZ_STRIP * sizeof(float));
        job->arrived = carve(memory, choices * strips);
    }
    job->spaces = carve_spaces(memory, threads, choices, max_size(call->up.cols, call->down.cols));
}

static mz_status experts(mz_host *host, const mz_experts *call) {
    experts_job job = {.call = *call};
    arena memory = {0};
    carve_experts(&job, &memory, host->threads);
    if (!reserve_counted(host, &memory)) return MZ_NO_MEMORY;
    carve_experts(&job, &memory, host->threads);
    const size_t width = call->down.rows;
    job.span_rows = span_rows(width, host->threads);
    for (size_t first = 0; first < call->tokens; first += PASS_TOKENS) {
        job.call.tokens = min_size(PASS_TOKENS, call->tokens - first);
        job.call.ids = call->ids + first * call->top_k;
        job.call.weights = call->weights + first * call->top_k;
        job.call.out = call->out + first * width;
        if (sort_choices(&job) != MZ_OK) return MZ_BAD_EXPERT;
        forget_tokens(job.spaces, host->threads);
        fill_tokens(host, &job.inputs, call->x + first * width, job.call.tokens);
        const size_t strips = job.batch_count * ceil_div(call->up.rows, MZ_STRIP);
        if (job.results && is_gated(call)) {
            for (size_t i = 0; i < strips; i += sizeof(vf)) vf_store(job.arrived + i, vf_set(0));
            host->run(host, half_task, &job, 2 * strips);
        } else {
            host->run(host, is_gated(call) ? gate_up_task : up_task, &job, strips);
        }
        if (job.results) {
            host->run(host, down_strip_task, &job, job.batch_count * ceil_div(width, MZ_STRIP));
            run_light(host, sum_task, &job, ceil_div(width, job.span_rows), call->tokens * call->top_k * width);
        } else {
            host->run(host, down_task, &job, ceil_div(width, job.span_rows));
        }
    }
    return MZ_OK;
}
