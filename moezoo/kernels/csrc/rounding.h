/* Rounding one group of inputs with error feedback: moezoo/formats/feedback.py gives the method. A lane is a row.

   Every trial scale goes through the whole group, feedback included, and each row keeps the one with the least loss. */
#pragma once
#include "common.h"

enum {
    TRIALS_AT_ONCE = 4, /* a column waits for the one before it, so several trials share the time */
    HALF_STEPS = 128,   /* in which the thresholds between the levels of a table are counted */
};

typedef struct {
    const mz_round *call;
    /* Of a table: its levels, and the half step at which each begins. Both are offset so as to be unsigned. */
    uint8_t levels[16], thresholds[16];
} rounding_job;

/* x is in units of the scale. Gives the nearest level, and its code. */
INLINE vf nearest_level(const rounding_job *job, vf x, vi *code) {
    const mz_round *call = job->call;
    if (call->level_count > 16) { /* consecutive whole numbers */
        const float lowest = call->levels[0];
        const vf level = vf_round(vf_min(vf_set(lowest + (call->level_count - 1)), vf_max(vf_set(lowest), x)));
        *code = vf_to_int(level - lowest);
        return level;
    }
    const vi half_steps = vf_to_int(vf_min(vf_set(HALF_STEPS - 1), vf_max(vf_set(0), 2 * x + HALF_STEPS / 2)));
    vi found = vi_set(0);
    for (int32_t bit = (int32_t)call->level_count / 2; bit; bit /= 2)
        found |= (half_steps >= (vi_lookup(job->thresholds, found | bit) & 0xff)) & bit;
    *code = found;
    return vi_to_float((vi_lookup(job->levels, found) & 0xff) - HALF_STEPS / 4);
}

/* The nearest scale that can be stored: a signed byte times the row's unit, or else a bfloat16. */
INLINE vf storable_scale(const mz_round *call, size_t row, vf scale) {
    if (!call->units) return (vf)((vi)as_scale((vf)((vi)scale & 0x7fffffff)) | ((vi)scale & INT32_MIN));
    const vf unit = vf_load(call->units + row);
    return vf_round(vf_min(vf_set(127), vf_max(vf_set(-127), scale / unit))) * unit;
}

/* Rounds the group with each of `count` scales, and gives their losses. With `is_final`, it stores the first's result.
 */
INLINE void try_scales(const rounding_job *job, size_t row, const int count, const int is_final, const vf *scales,
                       vf *losses) {
    const mz_round *call = job->call;
    vf errors[MZ_GROUP][TRIALS_AT_ONCE], inverses[TRIALS_AT_ONCE];
    UNROLLED (int t = 0; t < count; t++) {
        inverses[t] = vf_select(scales[t] == 0, vf_set(0), 1 / scales[t]);
        losses[t] = vf_set(0);
    }
    for (size_t k = 0; k < MZ_GROUP; k++) {
        const size_t place = k * call->rows + row;
        const vf value = vf_load(call->values + place);
        vf targets[TRIALS_AT_ONCE];
        UNROLLED (int t = 0; t < count; t++) targets[t] = value;
        for (size_t j = 0; j < k; j++)
            UNROLLED (int t = 0; t < count; t++)
                targets[t] = vf_fma(errors[j][t], vf_set(call->feedback[j * MZ_GROUP + k]), targets[t]);
        UNROLLED (int t = 0; t < count; t++) {
            vi code;
            const vf rounded = nearest_level(job, targets[t] * inverses[t], &code) * scales[t];
            const vf miss = targets[t] - rounded;
            errors[k][t] = vf_load(call->originals + place) - rounded;
            losses[t] = vf_fma(miss * miss, vf_set(call->importances[k]), losses[t]);
            if (is_final)
                vf_store(call->errors + place, errors[k][t]), vi_store_i8((int8_t *)call->codes + place, code);
        }
    }
}

static void rounding_task(const void *context, size_t task, int thread) {
    const rounding_job *job = context;
    const mz_round *call = job->call;
    const size_t row = task * LANES;
    (void)thread;
    vi bits = vi_set(0);
    for (size_t k = 0; k < MZ_GROUP; k++)
        bits = vi_max(bits, vi_load(call->values + k * call->rows + row) & 0x7fffffff);
    vf least = vf_set(-MINUS_INFINITY), best = vf_set(0), scales[TRIALS_AT_ONCE], losses[TRIALS_AT_ONCE];
    for (size_t first = 0; first < call->trial_count; first += TRIALS_AT_ONCE) {
        UNROLLED (int t = 0; t < TRIALS_AT_ONCE; t++)
            scales[t] = storable_scale(call, row, (vf)bits * call->trials[min_size(first + t, call->trial_count - 1)]);
        try_scales(job, row, TRIALS_AT_ONCE, 0, scales, losses);
        UNROLLED (int t = 0; t < TRIALS_AT_ONCE; t++) {
            best = vf_select(losses[t] < least, scales[t], best);
            least = vf_select(losses[t] < least, losses[t], least);
        }
    }
    try_scales(job, row, 1, 1, &best, losses);
    vf_store(call->scales + row, best);
}

static mz_status round_with_feedback(mz_host *host, const mz_round *call) {
    rounding_job job = {.call = call};
    for (size_t i = 0; i < call->level_count && call->level_count <= 16; i++) {
        job.levels[i] = (uint8_t)(call->levels[i] + HALF_STEPS / 4);
        job.thresholds[i] = i ? (uint8_t)(call->levels[i - 1] + call->levels[i] + HALF_STEPS / 2) : 0;
    }
    host->run(host, rounding_task, &job, call->rows / LANES);
    return MZ_OK;
}
