/* Ops that treat each token alone: RMS norm and RoPE. */
#pragma once
#include "common.h"

static void rms_norm_task(const void *context, size_t row, int thread) {
    const mz_rms_norm call = *(const mz_rms_norm *)context;
    const float *x = call.x + row * call.width;
    (void)thread;
    vf squares = vf_set(0);
    for (size_t i = 0; i < call.width; i += LANES) {
        const vf values = vf_load_upto(x + i, call.width - i);
        squares = vf_fma(values, values, squares);
    }
    const float scale = 1 / __builtin_sqrtf(vf_sum(squares) / (float)call.width + call.eps);
    for (size_t i = 0; i < call.width; i += LANES) {
        const size_t left = call.width - i;
        const vf normed = vf_load_upto(x + i, left) * scale;
        vf_store_upto(call.out + row * call.width + i, normed * vf_load_upto(call.weight + i, left), left);
    }
}

static mz_status rms_norm(mz_host *host, const mz_rms_norm *call) {
    run_light(host, rms_norm_task, call, call->rows, call->rows * call->width);
    return MZ_OK;
}

static void rope_task(const void *context, size_t token, int thread) {
    const mz_rope call = *(const mz_rope *)context;
    const float *cos = call.cos + token * call.pairs, *sin = call.sin + token * call.pairs;
    (void)thread;
    for (size_t head = token * call.heads; head < (token + 1) * call.heads; head++) {
        const float *x = call.x + head * call.width;
        float *out = call.out + head * call.width;
        for (size_t i = 0; call.interleaved && i < call.pairs; i++) {
            out[2 * i] = x[2 * i] * cos[i] - x[2 * i + 1] * sin[i];
            out[2 * i + 1] = x[2 * i + 1] * cos[i] + x[2 * i] * sin[i];
        }
        for (size_t i = 0; !call.interleaved && i < call.pairs; i += LANES) {
            const size_t left = call.pairs - i;
            const vf first = vf_load_upto(x + i, left), second = vf_load_upto(x + call.pairs + i, left);
            const vf c = vf_load_upto(cos + i, left), s = vf_load_upto(sin + i, left);
            vf_store_upto(out + i, first * c - second * s, left);
            vf_store_upto(out + call.pairs + i, second * c + first * s, left);
        }
        for (size_t i = 2 * call.pairs; i < call.width; i += LANES)
            vf_store_upto(out + i, vf_load_upto(x + i, call.width - i), call.width - i);
    }
}

static mz_status rope(mz_host *host, const mz_rope *call) {
    run_light(host, rope_task, call, call->tokens, call->tokens * call->heads * call->width);
    return MZ_OK;
}
