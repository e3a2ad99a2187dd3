/* Writes each new token's vectors into its sequence's state. */
#pragma once
#include "sequences.h"

typedef struct {
    const mz_store *call;
    int *overflowed;
} store_job;

/* Returns whether a finite value became infinite. */
INLINE int store_halves(uint8_t *out, const float *x, size_t width) {
    vi overflows = {0};
    for (size_t i = 0; i < width; i += LANES) {
        const vf values = vf_load_upto(x + i, width - i), magnitudes = (vf)((vu)values & 0x7fffffff);
        overflows |= (magnitudes >= 65520.f) & (magnitudes <= __FLT_MAX__);
        if (i + LANES <= width) {
            vf_store_f16(out + 2 * i, values);
            continue;
        }
        uint8_t halves[2 * LANES];
        vf_store_f16(halves, values);
        for (size_t byte = 0; byte < 2 * (width - i); byte++) out[2 * i + byte] = halves[byte];
    }
    return vi_spread_max(-overflows)[0];
}

/* As in ops/blocks.py. A value that is not finite spoils its block's scale, and so reaches the result. */
INLINE void store_blocks(uint8_t *out, const float *x, size_t width) {
    for (size_t start = 0; start < width; start += MZ_GROUP, out += MZ_BLOCK_BYTES) {
        const size_t count = min_size(MZ_GROUP, width - start);
        vi largest = {0};
        for (size_t i = 0; i < count; i += LANES)
            largest = vi_max(largest, (vi)vf_load_upto(x + start + i, count - i) & 0x7fffffff);
        const vf scale = as_scale((vf)vi_spread_max(largest) / 127.f);
        int8_t codes[MZ_GROUP];
        for (size_t i = 0; i < count; i += LANES)
            vi_store_i8(codes + i, (vi)((vu)(vf_load_upto(x + start + i, count - i) / scale + ROUNDER) << 24) >> 24);
        const uint16_t bits = ((vu)scale)[0] >> 16;
        __builtin_memcpy(out, &bits, 2);
        if (count == MZ_GROUP) __builtin_memcpy(out + 2, codes, MZ_GROUP);
        for (size_t i = 0; count < MZ_GROUP && i < count; i++) out[2 + i] = codes[i];
    }
}

static void store_task(const void *context, size_t token, int thread) {
    const store_job *job = context;
    const mz_store call = *job->call;
    const mz_sequence *sequence = sequence_of(call.batch, token);
    const mz_matrix *held = &sequence->held;
    const size_t rows = finished_rows(call.batch, sequence, token), row = rows - 1 - sequence->first;
    (void)thread;
    if (rows * call.batch->rate != position_of(sequence, token) + 1) return; /* its run goes on */
    for (size_t head = 0; head < call.heads; head++) {
        const float *x = call.x + (token * call.heads + head) * call.width;
        uint8_t *out = (uint8_t *)held->data + head * held->data_step + row * held->row_bytes;
        if (held->format == MZ_BLOCKS) {
            store_blocks(out, x, call.width);
            continue;
        }
        if (held->format == MZ_FLOAT16) {
            if (store_halves(out, x, call.width)) __atomic_store_n(job->overflowed, 1, __ATOMIC_RELAXED);
            continue;
        }
        for (size_t i = 0; i < call.width; i += LANES)
            vf_store_upto((float *)out + i, vf_load_upto(x + i, call.width - i), call.width - i);
    }
}

static mz_status store(mz_host *host, const mz_store *call) {
    int overflowed = 0;
    const size_t tokens = call->batch->tokens;
    run_light(host, store_task, &(store_job){call, &overflowed}, tokens, tokens * call->heads * call->width);
    return overflowed ? MZ_OVERFLOW : MZ_OK;
}
