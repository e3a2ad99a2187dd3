/* The parts of Mamba-2 and delta attention that look back: the short convolution and the two recurrences. */
#pragma once
#include "chunks.h"

enum { CONVOLUTION_SPAN = 256 }; /* channels in a task */

static void convolution_task(const void *context, size_t task, int thread) {
    const mz_convolution call = *(const mz_convolution *)context;
    const size_t spans = ceil_div(call.channels, CONVOLUTION_SPAN), start = task % spans * CONVOLUTION_SPAN;
    const size_t width = min_size(CONVOLUTION_SPAN, call.channels - start);
    const mz_sequence *sequence = call.batch->sequences + task / spans;
    (void)thread;
    float weights[MZ_MAX_KERNEL_SIZE][CONVOLUTION_SPAN]; /* transposed, so that a lane is a channel */
    for (size_t c = 0; c < width; c++)
        for (size_t k = 0; k < call.kernel_size; k++) weights[k][c] = call.weight[(start + c) * call.kernel_size + k];
    for (size_t token = sequence->start; token < sequence->start + sequence->count; token++) {
        const size_t end = held_row(sequence, token) + 1, seen = min_size(end, call.kernel_size);
        const float *x = (const float *)sequence->held.data + (end - seen) * call.channels + start;
        for (size_t c = 0; c < width; c += LANES) {
            vf sum = call.bias ? vf_load_upto(call.bias + start + c, width - c) : vf_set(0);
            for (size_t k = 0; k < seen; k++)
                sum = vf_fma(vf_load_upto(x + k * call.channels + c, width - c),
                             vf_load_upto(weights[call.kernel_size - seen + k] + c, width - c), sum);
            vf_store_upto(call.out + token * call.channels + start + c, sum * vf_sigmoid(sum), width - c);
        }
    }
}

static mz_status convolution(mz_host *host, const mz_convolution *call) {
    if (!holds_float32(call->batch)) return MZ_BAD_STATE;
    run_light(host, convolution_task, call, call->batch->count * ceil_div(call->channels, CONVOLUTION_SPAN),
              call->batch->tokens * call->channels);
    return MZ_OK;
}

typedef struct {
    const void *call;
    float *scratch; /* `floats` for each thread, if a sequence may be long enough for chunks */
    size_t floats;
} scan_job;

/* A task for each head of each sequence. */
static mz_status scan(mz_host *host, mz_task *task, scan_job job, const mz_batch *batch, size_t heads) {
    if (batch->tokens >= CHUNKED_TOKENS) {
        job.scratch = host->reserve(host, host->threads * job.floats * sizeof(float));
        if (!job.scratch) return MZ_NO_MEMORY;
    }
    host->run(host, task, &job, batch->count * heads);
    return MZ_OK;
}

/* `count` rows of a head's state, through one token. */
INLINE void mamba_rows(const int count, const float *old, float *state, size_t size, vf decay, const float *x,
                       const float *B, const float *C, float *y) {
    vf sums[4] = {0};
    for (size_t n = 0; n < size; n += LANES) {
        const vf b = vf_load_upto(B + n, size - n), c = vf_load_upto(C + n, size - n);
        UNROLLED (int r = 0; r < count; r++) {
            const vf updated = vf_fma(vf_load_upto(old + r * size + n, size - n), decay, b * x[r]);
            vf_store_upto(state + r * size + n, updated, size - n);
            sums[r] = vf_fma(updated, c, sums[r]);
        }
    }
    float totals[4];
    vf_sum4(totals, sums);
    UNROLLED (int r = 0; r < count; r++) y[r] = totals[r];
}

static void mamba_task(const void *context, size_t task, int thread) {
    const scan_job *job = context;
    const mz_mamba call = *(const mz_mamba *)job->call;
    const mz_sequence *sequence = call.batch->sequences + task / call.heads;
    const size_t head = task % call.heads, group = head / (call.heads / call.groups);
    const float *old = sequence->state + head * call.width * call.size;
    float *state = sequence->new_state + head * call.width * call.size;
    if (sequence->count >= CHUNKED_TOKENS) {
        mamba_in_chunks(&call, sequence, head, job->scratch + thread * job->floats);
        return;
    }
    for (size_t token = sequence->start; token < sequence->start + sequence->count; token++, old = state) {
        const size_t place = token * call.heads + head, shared = (token * call.groups + group) * call.size;
        const vf decay = vf_exp(vf_set(call.log_decay[place]));
#define ROWS(count)                                                                                                    \
    mamba_rows(count, old + p * call.size, state + p * call.size, call.size, decay, call.x + place * call.width + p,   \
               call.B + shared, call.C + shared, call.out + place * call.width + p)
        size_t p = 0;
        for (; p + 4 <= call.width; p += 4) ROWS(4);
        for (; p < call.width; p++) ROWS(1);
#undef ROWS
    }
}

static mz_status mamba(mz_host *host, const mz_mamba *call) {
    return scan(host, mamba_task, (scan_job){call, NULL, band_floats(mamba_shape(call))}, call->batch, call->heads);
}

/* `count` vectors of a head's value channels, through one token. Only the last may be partial. */
INLINE void delta_columns(const int count, const mz_delta *call, size_t place, size_t col, const float *old,
                          float *state) {
    const size_t keys = call->key_width, width = call->value_width, left = count > 1 ? LANES : width - col;
    const float *q = call->q + key_start(call, place), *k = call->k + key_start(call, place);
    const float *decay = call->decay + place * call->decays;
    const size_t step = call->decays > 1;
    vf errors[4], outputs[4];
    UNROLLED (int i = 0; i < count; i++) {
        errors[i] = vf_load_upto(call->v + place * width + col + i * LANES, left);
        outputs[i] = vf_set(0);
    }
    for (size_t r = 0; r < keys; r++)
        UNROLLED (int i = 0; i < count; i++)
            errors[i] = vf_fma(vf_load_upto(old + r * width + col + i * LANES, left), vf_set(-k[r] * decay[r * step]),
                               errors[i]);
    UNROLLED (int i = 0; i < count; i++) errors[i] *= call->beta[place];
    for (size_t r = 0; r < keys; r++)
        UNROLLED (int i = 0; i < count; i++) {
            const size_t at = r * width + col + i * LANES;
            const vf updated = vf_fma(vf_load_upto(old + at, left), vf_set(decay[r * step]), errors[i] * k[r]);
            vf_store_upto(state + at, updated, left);
            outputs[i] = vf_fma(updated, vf_set(q[r]), outputs[i]);
        }
    UNROLLED (int i = 0; i < count; i++) vf_store_upto(call->out + place * width + col + i * LANES, outputs[i], left);
}

static void delta_task(const void *context, size_t task, int thread) {
    const scan_job *job = context;
    const mz_delta call = *(const mz_delta *)job->call;
    const mz_sequence *sequence = call.batch->sequences + task / call.heads;
    const size_t head = task % call.heads;
    const float *old = sequence->state + head * call.key_width * call.value_width;
    float *state = sequence->new_state + head * call.key_width * call.value_width;
    if (sequence->count >= CHUNKED_TOKENS) {
        delta_in_chunks(&call, sequence, head, job->scratch + thread * job->floats);
        return;
    }
    for (size_t token = sequence->start; token < sequence->start + sequence->count; token++, old = state) {
        size_t col = 0;
        for (; col + 4 * LANES <= call.value_width; col += 4 * LANES)
            delta_columns(4, &call, token * call.heads + head, col, old, state);
        for (; col < call.value_width; col += LANES)
            delta_columns(1, &call, token * call.heads + head, col, old, state);
    }
}

static mz_status delta(mz_host *host, const mz_delta *call) {
    return scan(host, delta_task, (scan_job){call, NULL, delta_floats(call)}, call->batch, call->heads);
}
