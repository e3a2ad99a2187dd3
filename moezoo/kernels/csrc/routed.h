/* Each choice's product with one matrix of a stack, or with its transpose: the parts of an expert block, unfused. */
#pragma once
#include "experts.h"
#include "matmul_transposed.h"

typedef struct {
    const mz_routed *call;
    experts_job sorted; /* in which each choice is a token of its own */
} routed_job;

INLINE size_t routed_width(const mz_routed *call) { return call->transposed ? call->stack.cols : call->stack.rows; }

/* One batch by one strip of the outputs. */
static void routed_task(const void *context, size_t task, int thread) {
    const routed_job *job = context;
    const mz_routed *call = job->call;
    workspace *space = job->sorted.spaces + thread;
    const size_t width = routed_width(call), strips = ceil_div(width, MZ_STRIP), index = quotient(task, strips),
                 start = (task - index * strips) * MZ_STRIP;
    const batch work = job->sorted.batches[index];
    const size_t *choices = job->sorted.choice_tokens + work.first;
    const mz_matrix w = stack_item(&call->stack, work.expert);
    const token_rows *inputs = &job->sorted.inputs;
    for (size_t t = 0; t < work.count; t++) space->tokens[t] = token_row(inputs, quotient(choices[t], call->share));
    float *products = space->products[0];
    if (call->transposed) multiply_transposed(&w, 0, w.rows, start, space, work.count, products);
    else
        multiply(&w, start, inputs->form, space, work.count, products,
                 next_strip(&job->sorted, &call->stack, index, start));
    for (size_t t = 0; t < work.count; t++)
        for (size_t i = 0; i < MZ_STRIP && start + i < width; i += LANES)
            vf_store_upto(call->out + choices[t] * width + start + i, vf_load(products + t * MZ_STRIP + i),
                          width - start - i);
}

static void carve_routed(routed_job *job, arena *memory, int threads) {
    const mz_routed *call = job->call;
    const size_t tokens = call->choices / call->share;
    const token_form form =
        form_for(&call->stack, call->exact || call->transposed, tokens, call->choices / call->count);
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
    host->run(host, routed_task, &job, job.sorted.batch_count * ceil_div(routed_width(call), MZ_STRIP));
    return MZ_OK;
}
