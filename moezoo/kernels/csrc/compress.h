/* Compressed attention's entries: each run of tokens is pooled into one vector, by the token that ends it. */
#pragma once
#include "sequences.h"

INLINE size_t compress_input_width(const mz_compress *call) { return call->overlap ? 2 * call->width : call->width; }

/* The position of the first token that the entry of this position's run pools. */
INLINE size_t first_member(const mz_compress *call, size_t position) {
    const size_t start = position - position % call->rate;
    return call->overlap && start ? start - call->rate : start;
}

/* Some channels of an entry. `keys` starts at the first of its `runs` runs, and each run has its own channels. */
INLINE vf pool_runs(const mz_compress *call, const float *keys, const float *gates, size_t runs, size_t c) {
    const size_t stride = compress_input_width(call), run_values = call->rate * stride, left = call->width - c;
    const size_t first_channel = stride - runs * call->width + c;
    vf largest = vf_set(-__FLT_MAX__), total = vf_set(0), sum = vf_set(0);
    for (size_t run = 0; run < runs; run++)
        for (size_t at = first_channel + run * call->width; at < run_values; at += stride)
            largest = vf_max(largest,
                             vf_load_upto(gates + run * run_values + at, left) + vf_load_upto(call->bias + at, left));
    for (size_t run = 0; run < runs; run++, keys += run_values, gates += run_values)
        for (size_t at = first_channel + run * call->width; at < run_values; at += stride) {
            const vf weight = vf_exp(vf_load_upto(gates + at, left) + vf_load_upto(call->bias + at, left) - largest);
            total += weight;
            sum = vf_fma(weight, vf_load_upto(keys + at, left), sum);
        }
    return sum / total;
}

static void compress_task(const void *context, size_t token, int thread) {
    const mz_compress call = *(const mz_compress *)context;
    const mz_sequence *sequence = sequence_of(call.batch, token);
    const size_t position = position_of(sequence, token), first = first_member(&call, position);
    const float *keys = (const float *)sequence->held.data + (first - sequence->first) * compress_input_width(&call);
    const float *gates = keys + sequence->held.data_step / sizeof(float);
    const size_t runs = (position + 1) % call.rate ? 0 : (position + 1 - first) / call.rate;
    (void)thread;
    call.starts[token] = (int64_t)(position - position % call.rate);
    for (size_t c = 0; c < call.width; c += LANES)
        vf_store_upto(call.out + token * call.width + c, runs ? pool_runs(&call, keys, gates, runs, c) : vf_set(0),
                      call.width - c);
}

static mz_status compress(mz_host *host, const mz_compress *call) {
    const mz_batch *batch = call->batch;
    if (!holds_float32(batch)) return MZ_BAD_STATE;
    for (size_t i = 0; i < batch->count; i++)
        if (batch->sequences[i].first > first_member(call, batch->sequences[i].past)) return MZ_BAD_STATE;
    run_light(host, compress_task, call, batch->tokens, batch->tokens * 2 * compress_input_width(call));
    return MZ_OK;
}
