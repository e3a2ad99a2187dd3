/* Each choice's product with one matrix of a stack, or with its transpose: the parts of an expert block, unfused. */
#pragma once
#include "experts.h"
#include "matmul_transposed.h"

typedef struct {
    const mz_routed *call;
    experts_job sorted; /* in which each choice is a token of its own */
} routed_job;

INLINE size_t routed_width(const mz_routed *call) { return call->transposed ? call->stack.cols : call->stack.rows; }

/* One batch by the strip of the outputs at `start`. */
static void route_strip(const routed_job *job, workspace *space, size_t index, size_t start) {
    const mz_routed *call = job->call;
    const size_t width = routed_width(call);
    const batch work = job->sorted.batches[index];
    const size_t *choices = job->sorted.choice_tokens + work.first;
    const mz_matrix w = stack_item(&call->stack, work.expert);
    const token_rows *inputs = &job->sorted.inputs;
    for (size_t t = 0; t < work.count; t++) space->tokens[t] = token_row(inputs, quotient(choices[t], call->share));
    float *products = space->products[0];
    if (call->transposed) multiply_gradients(&w, start, inputs->form, space, work.count, products);
    else
        multiply(&w, start, inputs->form, space, work.count, products,
                 next_strip(&job->sorted, &call->stack, index, start));
    for (size_t t = 0; t < work.count; t++) {
        float *out = call->out + quotient(choices[t], call->summed) * width + start;
        for (size_t i = 0; i < MZ_STRIP && start + i < width; i += LANES) {
            const vf product = vf_load(products + t * MZ_STRIP + i);
            const size_t left = width - start - i;
            vf_store_upto(out + i, call->summed > 1 ? product + vf_load_upto(out + i, left) : product, left);
        }
    }
}

static void routed_task(const void *context, size_t task, int thread) {
    const routed_job *job = context;
    const size_t strips = ceil_div(routed_width(job->call), MZ_STRIP), index = quotient(task, strips);
    route_strip(job, job->sorted.spaces + thread, index, (task - index * strips) * MZ_STRIP);
}

/* One span of the outputs, through every batch, so that each sum has one order. */
static void summing_task(const void *context, size_t task, int thread) {
    const routed_job *job = context;
    const mz_routed *call = job->call;
    const size_t width = routed_width(call), start = task * job->sorted.span_rows;
    const size_t end = min_size(start + job->sorted.span_rows, width);
    clear_span(call->out, call->choices / call->summed, width, start, end);
    for (size_t index = 0; index < job->sorted.batch_count; index++)
        for (size_t row = start; row < end; row += MZ_STRIP) route_strip(job, job->sorted.spaces + thread, index, row);
}

static void carve_routed(routed_job *job, arena *memory, int threads) {
    const mz_routed *call = job->call;
    const size_t tokens = call->choices / call->share;
    const size_t share = call->choices / call->count;
    const token_form form = call->transposed ? gradient_form(&call->stack, call->exact, share)
                                             : form_for(&call->stack, call->exact, tokens, share);
    const size_t cols = call->transposed ? call->stack.rows : call->stack.cols;
    job->sorted.inputs = carve_tokens(memory, cols, form, tokens);
    carve_sorting(&job->sorted, memory, call->choices);
    job->sorted.spaces = carve_spaces(memory, threads, call->choices, cols);
}

static mz_status routed(mz_host *host, const mz_routed *call) {
    routed_job job = {call, {.call = {.experts = call->count, .tokens = call->choices, .top_k = 1, .ids = call->ids}}};
    arena memory = {0};
    carve_routed(&job, &memory, host->threads);
    if (!reserve_counted(host, &memory)) return MZ_NO_MEMORY;
    carve_routed(&job, &memory, host->threads);
    if (sort_choices(&job.sorted) != MZ_OK) return MZ_BAD_EXPERT;
    fill_tokens(host, &job.sorted.inputs, call->x, call->choices / call->share);
    const size_t width = routed_width(call);
    job.sorted.span_rows = span_rows(width, host->threads);
    if (call->summed > 1) host->run(host, summing_task, &job, ceil_div(width, job.sorted.span_rows));
    else host->run(host, routed_task, &job, job.sorted.batch_count * ceil_div(width, MZ_STRIP));
    return MZ_OK;
}
