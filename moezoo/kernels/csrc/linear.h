/* Dense projections: of a whole matrix, or of each attention head's rows of one. */
#pragma once
#include "matmul_transposed.h"

typedef struct {
    const mz_linear *call;
    int residuals; /* after the rounded tokens come their rounding errors, as further tokens */
    size_t blocks; /* a task is one block of tokens by one strip of one head's outputs */
    token_rows inputs;
    workspace *spaces;
} linear_job;

INLINE size_t input_width(const mz_linear *call) { return call->transposed ? call->head_rows : call->weight.cols; }
INLINE size_t output_width(const mz_linear *call) { return call->transposed ? call->weight.cols : call->head_rows; }

INLINE size_t strip_count(const mz_linear *call) {
    const int unaligned = !call->transposed && (call->first_row | (call->heads > 1 ? call->head_step : 0)) % MZ_STRIP;
    return ceil_div(output_width(call), MZ_STRIP) + unaligned;
}

INLINE size_t task_count(const linear_job *job, const mz_linear *call) {
    return call->heads * job->blocks * strip_count(call);
}

static void linear_task(const void *context, size_t task, int thread) {
    const linear_job *job = context;
    const mz_linear *call = job->call;
    for (; call->joined && task >= task_count(job, call); call++) task -= task_count(job, call);
    const mz_matrix *w = &call->weight;
    workspace *space = job->spaces + thread;
    const size_t strips = strip_count(call), pass = quotient(task, strips), strip = task - pass * strips;
    const size_t head = quotient(pass, job->blocks), block = pass - head * job->blocks;
    const size_t first = share_start(call->tokens, job->blocks, block);
    const size_t count = share_start(call->tokens, job->blocks, block + 1) - first;
    const size_t head_row = call->first_row + head * call->head_step, width = output_width(call);
    /* Strips start at multiples of MZ_STRIP and a head's rows may not: `skipped` results come before its own. */
    const size_t skipped = call->transposed ? 0 : head_row % MZ_STRIP;
    const size_t start = max_size(strip * MZ_STRIP, skipped), end = min_size((strip + 1) * MZ_STRIP, skipped + width);
    if (start >= end) return;
    for (size_t t = 0; t < count; t++) space->tokens[t] = token_row(&job->inputs, (first + t) * call->heads + head);
    float *products = space->products[0];
    if (call->is_gradient) {
        multiply_gradients(w, start, job->inputs.form, space, count, products);
    } else if (call->transposed) {
        if (head + 1 < call->heads) prefetch_part(w, head_row + call->head_step, call->head_rows, strip, strips);
        multiply_transposed(w, head_row, call->head_rows, start, space, count, products);
    } else {
        const size_t row = head_row - skipped + strip * MZ_STRIP;
        const strip_place next = strip + 1 < strips        ? find_strip(w, 0, row + MZ_STRIP)
                                 : block + 1 < job->blocks ? find_strip(w, 0, head_row - skipped)
                                 : call->joined
                                     ? find_strip(&call[1].weight, 0, 0)
                                     : find_strip(w, 0, head + 1 < call->heads ? head_row + call->head_step : row);
        const size_t extra = job->residuals ? count : 0;
        for (size_t t = 0; t < extra; t++) space->tokens[count + t] = token_row(&job->inputs, call->tokens + first + t);
        multiply(w, row, job->inputs.form, space, count + extra, products, next);
        for (size_t i = 0; i < extra * MZ_STRIP; i += LANES)
            vf_store(products + i, vf_load(products + i) + vf_load(products + count * MZ_STRIP + i));
    }
    for (size_t t = 0; t < count; t++)
        for (size_t i = start; i < end; i += LANES)
            vf_store_upto(call->out + ((first + t) * call->heads + head) * width + i - skipped,
                          vf_load(products + t * MZ_STRIP + i % MZ_STRIP), end - i);
}

static void carve_linear(linear_job *job, arena *memory, int threads) {
    const mz_linear *call = job->call;
    /* A share of 0 keeps packed weights from being rounded to bfloat16. */
    const size_t share = call->precise && is_packed(call->weight.format) ? 0 : call->tokens;
    token_form form = call->is_gradient ? gradient_form(&call->weight, call->exact, share)
                                        : form_for(&call->weight, call->exact || call->transposed, call->tokens, share);
    for (const mz_linear *part = call; part->joined; part++)
        form = common_form(form, form_for(&part[1].weight, call->exact, call->tokens, call->tokens));
    job->residuals = call->precise && form != AS_FLOAT32 && !call->weight.bias;
    if (call->precise && !job->residuals) form = AS_FLOAT32;
    job->inputs = carve_tokens(memory, input_width(call), form, call->tokens * call->heads * (1 + job->residuals));
    job->spaces = carve_spaces(memory, threads, call->tokens * (1 + job->residuals), input_width(call));
}

static void residual_task(const void *context, size_t token, int thread) {
    const linear_job *job = context;
    const token_rows rows = job->inputs;
    const uint8_t *x = (const uint8_t *)(job->call->x + token * rows.cols);
    (void)thread;
    for (size_t col = 0; col < rows.cols; col += MZ_GROUP) {
        float errors[MZ_GROUP];
        UNROLLED (int i = 0; i < MZ_GROUP; i += LANES)
            vf_store(errors + i,
                     load_floats_upto(MZ_FLOAT32, x, col + i, rows.cols) - load_rounded(&rows, token, col + i));
        put_group(&rows, job->call->tokens + token, col, errors);
    }
}

static mz_status linear(mz_host *host, const mz_linear *call) {
    linear_job job = {.call = call};
    arena memory = {0};
    carve_linear(&job, &memory, host->threads);
    if (!reserve_counted(host, &memory)) return MZ_NO_MEMORY;
    carve_linear(&job, &memory, host->threads);
    job.blocks = ceil_div(call->tokens * (1 + job.residuals), BLOCK);
    size_t tasks = task_count(&job, call);
    for (const mz_linear *part = call; part->joined; part++) tasks += task_count(&job, part + 1);
    fill_tokens(host, &job.inputs, call->x, call->tokens * call->heads);
    if (job.residuals) run_light(host, residual_task, &job, call->tokens, call->tokens * call->weight.cols * 8);
    host->run(host, linear_task, &job, tasks);
    return MZ_OK;
}
