/* The two ops of hyper-connections. */
#pragma once
#include "common.h"

/* Divides each of `size` lines by its sum plus eps. `across` leads to the next line, `along` to a line's next entry. */
static void normalize_lines(float *matrix, size_t size, size_t across, size_t along, float eps) {
    for (float *line = matrix; line < matrix + size * across; line += across) {
        float sum = 0;
        for (size_t i = 0; i < size; i++) sum += line[i * along];
        for (size_t i = 0; i < size; i++) line[i * along] /= sum + eps;
    }
}

static void sinkhorn_task(const void *context, size_t token, int thread) {
    const mz_sinkhorn call = *(const mz_sinkhorn *)context;
    const size_t size = call.size;
    float *out = call.out + token * size * size;
    (void)thread;
    for (size_t row = 0; row < size; row++) {
        const float *logits = call.logits + (token * size + row) * size;
        float largest = logits[0];
        for (size_t i = 1; i < size; i++) largest = logits[i] > largest ? logits[i] : largest;
        for (size_t i = 0; i < size; i++) out[row * size + i] = vf_exp(vf_set(logits[i] - largest))[0];
    }
    normalize_lines(out, size, size, 1, 0);
    for (size_t i = 0; i < size * size; i++) out[i] += call.eps;
    for (size_t round = 0; round < call.rounds; round++) {
        if (round) normalize_lines(out, size, size, 1, call.eps);
        normalize_lines(out, size, 1, size, call.eps);
    }
}

static mz_status sinkhorn(mz_host *host, const mz_sinkhorn *call) {
    run_light(host, sinkhorn_task, call, call->tokens, call->tokens * call->rounds * call->size * call->size * LANES);
    return MZ_OK;
}

static void mix_task(const void *context, size_t task, int thread) {
    const mz_mix call = *(const mz_mix *)context;
    const size_t token = task / call.outputs;
    const float *weights = call.weights + token * call.inputs * call.outputs + task % call.outputs;
    const float *streams = call.streams + token * call.inputs * call.width;
    (void)thread;
    for (size_t c = 0; c < call.width; c += LANES) {
        vf sum = vf_set(0);
        for (size_t i = 0; i < call.inputs; i++)
            sum = vf_fma(vf_load_upto(streams + i * call.width + c, call.width - c), vf_set(weights[i * call.outputs]),
                         sum);
        vf_store_upto(call.out + task * call.width + c, sum, call.width - c);
    }
}

static mz_status mix(mz_host *host, const mz_mix *call) {
    const size_t tasks = call->tokens * call->outputs;
    run_light(host, mix_task, call, tasks, tasks * call->width);
    return MZ_OK;
}
