/* The one pass of sampling that reads the whole vocabulary. */
#pragma once
#include "common.h"

static void probabilities_task(const void *context, size_t block, int thread) {
    const mz_probabilities call = *(const mz_probabilities *)context;
    const size_t start = block * call.block, end = min_size(start + call.block, call.count);
    (void)thread;
    vf sum = vf_set(0);
    for (size_t i = start; i < end; i += LANES) {
        const vf scores = vf_load_upto(call.scores + i, end - i);
        const vi counted = (scores > call.floor) & (vi_lane_index() < (int32_t)(end - i));
        sum += vf_select(counted, vf_exp((scores - call.best) * call.sharpness), vf_set(0));
    }
    call.out[block] = vf_sum(sum);
}

static mz_status probabilities(mz_host *host, const mz_probabilities *call) {
    run_light(host, probabilities_task, call, ceil_div(call->count, call->block), call->count);
    return MZ_OK;
}
