/* Ops that treat each token alone: norms, elementwise arithmetic and RoPE. */
#pragma once
#include "common.h"

static void norm_task(const void *context, size_t row, int thread) {
    const mz_norm call = *(const mz_norm *)context;
    const float *x = call.x + row * call.width;
    (void)thread;
    vf sums = vf_set(0), squares = vf_set(0);
    for (size_t i = 0; call.centered && i < call.width; i += LANES) sums += vf_load_upto(x + i, call.width - i);
    const float mean = vf_sum(sums) / (float)call.width;
    for (size_t i = 0; i < call.width; i += LANES) {
        const vi inside = vi_lane_index() < (int32_t)(call.width - i);
        const vf values = vf_select(inside, vf_load_upto(x + i, call.width - i) - mean, vf_set(0));
        squares = vf_fma(values, values, squares);
    }
    const float scale = 1 / __builtin_sqrtf(vf_sum(squares) / (float)call.width + call.eps);
    for (size_t i = 0; i < call.width; i += LANES) {
        const size_t left = call.width - i;
        vf normed = (vf_load_upto(x + i, left) - mean) * scale;
        if (call.weight) normed *= vf_load_upto(call.weight + i, left);
        if (call.bias) normed += vf_load_upto(call.bias + i, left);
        vf_store_upto(call.out + row * call.width + i, normed, left);
    }
}

static mz_status norm(mz_host *host, const mz_norm *call) {
    run_light(host, norm_task, call, call->rows, call->rows * call->width);
    return MZ_OK;
}

/* log(1 + u) is twice the inverse tanh of s = u / (2 + u), whose series is short for u up to 1. */
INLINE vf vf_softplus(vf x) {
    const vf u = vf_exp((vf)((vu)x | 0x80000000)), s = u / (2 + u);
    vf series = vf_set(0);
    UNROLLED (int power = 13; power > 0; power -= 2) series = vf_fma(series, s * s, vf_set(2.f / power));
    return vf_fma(series, s, vf_max(vf_set(0), x));
}

INLINE float *operand_row(const mz_operand *operand, const size_t index[MZ_AXES - 1]) {
    float *row = operand->data;
    UNROLLED (int axis = 0; axis < MZ_AXES - 1; axis++) row += index[axis] * operand->steps[axis];
    return row;
}

INLINE vf load_operand(const mz_operand *operand, const float *row, size_t col, size_t left) {
    return operand->steps[MZ_AXES - 1] ? vf_load_upto(row + col, left) : vf_set(*row);
}

static void combine_task(const void *context, size_t row, int thread) {
    const mz_combine *call = context;
    const size_t width = call->sizes[MZ_AXES - 1];
    (void)thread;
    size_t index[MZ_AXES - 1] = {0};
    for (int axis = MZ_AXES - 2; row; axis--) {
        const size_t outer = quotient(row, call->sizes[axis]);
        index[axis] = row - outer * call->sizes[axis];
        row = outer;
    }
    const float *x = operand_row(&call->x, index), *gain = operand_row(&call->gain, index),
                *offset = operand_row(&call->offset, index);
    float *out = operand_row(&call->out, index);
    for (size_t col = 0; col < width; col += LANES) {
        const size_t left = width - col;
        vf values = load_operand(&call->x, x, col, left);
        if (call->function == MZ_SILU) values *= vf_sigmoid(values);
        if (call->function == MZ_SOFTPLUS) values = vf_softplus(values);
        if (call->function == MZ_SIGMOID) values = vf_sigmoid(values);
        if (call->function == MZ_EXP) values = vf_exp(values);
        if (call->function == MZ_GELU) values = vf_gelu(values);
        values = vf_min(vf_set(call->high), vf_max(vf_set(call->low), values));
        values =
            vf_fma(values, load_operand(&call->gain, gain, col, left), load_operand(&call->offset, offset, col, left));
        vf_store_upto(out + col, values, left);
    }
}

static mz_status combine(mz_host *host, const mz_combine *call) {
    size_t rows = 1;
    for (int axis = 0; axis < MZ_AXES - 1; axis++) rows *= call->sizes[axis];
    run_light(host, combine_task, call, rows, rows * call->sizes[MZ_AXES - 1]);
    return MZ_OK;
}

static void rope_task(const void *context, size_t token, int thread) {
    const mz_rope call = *(const mz_rope *)context;
    const float *cos = call.cos + token * call.pairs, *sin = call.sin + token * call.pairs;
    const size_t kept = call.width - 2 * call.pairs;
    const size_t first_turned = call.trailing ? kept : 0, first_kept = call.trailing ? 0 : 2 * call.pairs;
    (void)thread;
    for (size_t head = 0; head < call.heads; head++) {
        const size_t start = (token * call.heads + head) * call.width;
        const float *x = call.x + start + first_turned;
        float *out = call.out + start + first_turned;
        for (size_t i = 0; call.interleaved && i < call.pairs; i++) {
            const float a = x[2 * i], b = x[2 * i + 1];
            out[2 * i] = a * cos[i] - b * sin[i];
            out[2 * i + 1] = b * cos[i] + a * sin[i];
        }
        for (size_t i = 0; !call.interleaved && i < call.pairs; i += LANES) {
            const size_t left = call.pairs - i;
            const vf c = vf_load_upto(cos + i, left), s = vf_load_upto(sin + i, left);
            const vf a = vf_load_upto(x + i, left), b = vf_load_upto(x + call.pairs + i, left);
            vf_store_upto(out + i, a * c - b * s, left);
            vf_store_upto(out + call.pairs + i, b * c + a * s, left);
        }
        for (size_t i = start + first_kept, end = i + kept; i < end; i += LANES)
            vf_store_upto(call.out + i, vf_load_upto(call.x + i, end - i), end - i);
    }
}

static mz_status rope(mz_host *host, const mz_rope *call) {
    run_light(host, rope_task, call, call->tokens, call->tokens * call->heads * call->width);
    return MZ_OK;
}
