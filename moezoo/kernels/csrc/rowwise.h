/* Ops that treat each token alone: RMS norm, elementwise arithmetic and RoPE. */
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

/* log(1 + u) is twice the inverse tanh of s = u / (2 + u), whose series is short for u up to 1. */
INLINE vf vf_softplus(vf x) {
    const vf u = vf_exp((vf)((vu)x | 0x80000000)), s = u / (2 + u);
    vf series = vf_set(0);
    UNROLLED (int power = 13; power > 0; power -= 2) series = vf_fma(series, s * s, vf_set(2.f / power));
    return vf_fma(series, s, vf_max(vf_set(0), x));
}

INLINE float *operand_row(const mz_operand *operand, size_t i, size_t j, size_t k) {
    return operand->data + i * operand->steps[0] + j * operand->steps[1] + k * operand->steps[2];
}

INLINE vf load_operand(const mz_operand *operand, const float *row, size_t col, size_t left) {
    return operand->steps[3] ? vf_load_upto(row + col, left) : vf_set(*row);
}

static void combine_row(const mz_combine *call, size_t i, size_t j, size_t k) {
    const float *x = operand_row(&call->x, i, j, k), *gain = operand_row(&call->gain, i, j, k),
                *offset = operand_row(&call->offset, i, j, k);
    float *out = operand_row(&call->out, i, j, k);
    for (size_t col = 0; col < call->sizes[3]; col += LANES) {
        const size_t left = call->sizes[3] - col;
        vf values = load_operand(&call->x, x, col, left);
        if (call->function == MZ_SILU) values *= vf_sigmoid(values);
        if (call->function == MZ_SOFTPLUS) values = vf_softplus(values);
        values = vf_min(vf_set(call->high), vf_max(vf_set(call->low), values));
        values =
            vf_fma(values, load_operand(&call->gain, gain, col, left), load_operand(&call->offset, offset, col, left));
        vf_store_upto(out + col, values, left);
    }
}

/* Only decode calls this, on a few tokens, so one thread does it all. */
static mz_status combine(mz_host *host, const mz_combine *call) {
    (void)host;
    for (size_t i = 0; i < call->sizes[0]; i++)
        for (size_t j = 0; j < call->sizes[1]; j++)
            for (size_t k = 0; k < call->sizes[2]; k++) combine_row(call, i, j, k);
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
