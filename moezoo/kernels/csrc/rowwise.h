/* Ops that treat each token alone: RMS norm and RoPE. */
#pragma once
#include "formats.h"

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

INLINE void store_floats_upto(mz_format format, uint8_t *row, size_t col, vf values, size_t left) {
    if (format == MZ_FLOAT32) {
        vf_store_upto((float *)row + col, values, left);
    } else if (left >= LANES) {
        vf_store_f16(row + 2 * col, values);
    } else {
        uint8_t halves[2 * LANES];
        vf_store_f16(halves, values);
        for (size_t i = 0; i < 2 * left; i++) row[2 * col + i] = halves[i];
    }
}

static void rope_task(const void *context, size_t token, int thread) {
    const mz_rope call = *(const mz_rope *)context;
    const mz_format format = call.out.first.format;
    const size_t width = call.out.first.cols, row = call.out.first.rows - call.tokens + token % call.tokens;
    (void)thread;
    for (size_t head = 0; head < call.heads; head++) {
        const float *x = call.x + (token * call.heads + head) * width;
        uint8_t *out =
            (uint8_t *)head_matrix(&call.out, token / call.tokens, head).data + row * call.out.first.row_bytes;
        for (size_t i = 0; i < call.pairs; i += LANES) {
            const size_t left = min_size(LANES, call.pairs - i), angle = token * call.pairs + i;
            const vf c = vf_load_upto(call.cos + angle, left), s = vf_load_upto(call.sin + angle, left);
            if (call.interleaved) {
                float turned[2 * LANES] = {0};
                for (size_t p = 0; p < left; p++) {
                    const float a = x[2 * (i + p)], b = x[2 * (i + p) + 1];
                    turned[2 * p] = a * c[p] - b * s[p];
                    turned[2 * p + 1] = b * c[p] + a * s[p];
                }
                for (size_t p = 0; p < 2 * left; p += LANES)
                    store_floats_upto(format, out, 2 * i + p, vf_load(turned + p), 2 * left - p);
            } else {
                const vf a = vf_load_upto(x + i, left), b = vf_load_upto(x + call.pairs + i, left);
                store_floats_upto(format, out, i, a * c - b * s, left);
                store_floats_upto(format, out, call.pairs + i, b * c + a * s, left);
            }
        }
        for (size_t i = 2 * call.pairs; i < width; i += LANES)
            store_floats_upto(format, out, i, vf_load_upto(x + i, width - i), width - i);
    }
}

static mz_status rope(mz_host *host, const mz_rope *call) {
    const size_t tokens = call->batch * call->tokens;
    run_light(host, rope_task, call, tokens, tokens * call->heads * call->out.first.cols);
    return MZ_OK;
}
