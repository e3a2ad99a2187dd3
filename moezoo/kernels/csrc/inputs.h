/* The two ops that start a pass. They read ids and positions as they run, so a recorded call serves any. */
#pragma once
#include "expand.h"

static void lookup_task(const void *context, size_t task, int thread) {
    const mz_lookup *call = context;
    const size_t cols = call->table.cols, strips = ceil_div(cols, MZ_STRIP), token = quotient(task, strips);
    const size_t col = (task - token * strips) * MZ_STRIP;
    _Alignas(64) float values[MZ_STRIP];
    (void)thread;
    const size_t row = (size_t)call->ids[token] - call->first;
    const int is_held = row < call->table.rows;
    if (is_held) expand_rows(&call->table, row, col, 1, values);
    for (size_t i = 0; i < MZ_STRIP && col + i < cols; i += LANES)
        vf_store_upto(call->out + token * cols + col + i, is_held ? vf_load(values + i) : vf_set(0), cols - col - i);
}

static mz_status lookup(mz_host *host, const mz_lookup *call) {
    for (size_t token = 0; token < call->tokens && !call->is_share; token++)
        if ((size_t)call->ids[token] >= call->table.rows) return MZ_BAD_TOKEN;
    const size_t tasks = call->tokens * ceil_div(call->table.cols, MZ_STRIP);
    run_light(host, lookup_task, call, tasks, tasks * MZ_STRIP * MZ_GROUP);
    return MZ_OK;
}

/* The angle is a float32 product, as in PyTorch. Doubles then remove its whole turns without losing digits. */
static void angles_task(const void *context, size_t token, int thread) {
    static const double TURN = 6.283185307179586, DOUBLE_ROUNDER = 0x1.8p52;
    const mz_angles *call = context;
    (void)thread;
    for (size_t i = 0; i < call->pairs; i += LANES) {
        vf quarter = vf_load_upto(call->frequencies + i, call->pairs - i) * (float)call->positions[token];
        UNROLLED (int lane = 0; lane < LANES; lane++) {
            const double angle = quarter[lane], turns = angle * (1 / TURN) + DOUBLE_ROUNDER - DOUBLE_ROUNDER;
            quarter[lane] = (float)((angle - turns * TURN) / 4);
        }
        /* Taylor's series up to an eighth of a turn, then the angle is doubled twice. */
        vf sin = vf_set(1), cos = vf_set(1);
        UNROLLED (int n = 10; n > 0; n -= 2) {
            sin = 1 - sin * quarter * quarter * (1.f / (n * (n + 1)));
            cos = 1 - cos * quarter * quarter * (1.f / (n * (n - 1)));
        }
        sin *= quarter;
        UNROLLED (int doubling = 0; doubling < 2; doubling++) {
            const vf doubled = 2 * sin * cos;
            cos = 1 - 2 * sin * sin;
            sin = doubled;
        }
        vf_store_upto(call->cos + token * call->pairs + i, cos * call->amplitude, call->pairs - i);
        vf_store_upto(call->sin + token * call->pairs + i, sin * call->amplitude, call->pairs - i);
    }
}

static mz_status angles(mz_host *host, const mz_angles *call) {
    run_light(host, angles_task, call, call->tokens, call->tokens * call->pairs * 8);
    return MZ_OK;
}
