/* Loops that find the machine's limits, for benchmarks to measure against.
   The work is in many tasks, as the ops' is: with one a thread, a slow core would hide the others' speed. */
#pragma once
#include "matmul_int.h"

typedef struct {
    const mz_limit *call;
    size_t tasks;
} limit_job;

static void limit_task(const void *context, size_t task, int thread) {
    const limit_job *job = context;
    const mz_limit call = *job->call;
    const size_t count = call.count / job->tasks;
    (void)thread;
    vi sums[12] = {0}, a = vi_set((int32_t)task), b = vi_set(0);
    if (call.kind == MZ_LIMIT_READ) { /* one stream */
        const uint8_t *p = call.memory + task * count;
        for (size_t i = 0; i + 4 * sizeof(vi) <= count; i += 4 * sizeof(vi))
            UNROLLED (int v = 0; v < 4; v++) sums[v] |= vi_load(p + i + v * sizeof(vi));
    } else if (call.kind == MZ_LIMIT_FLOAT) {
        vf floats[12] = {0}, x = vi_to_float(a);
        for (size_t i = 0; i < count / (12 * LANES); i++)
            UNROLLED (int v = 0; v < 12; v++) {
                floats[v] = vf_fma(x, x, floats[v]);
                KEEP_IN_REGISTER(floats[v]);
            }
        UNROLLED (int v = 0; v < 12; v++) sums[v] = (vi)floats[v];
    } else {
        for (size_t i = 0; i < count / (12 * 4 * LANES); i++)
            UNROLLED (int v = 0; v < 12; v++) {
                __asm__ volatile("" : IN_REGISTER(b)); /* or the product would be computed once */
                vi sum = vi_byte_dot(sums[v], a, b);
                KEEP_IN_REGISTER(sum);
                sums[v] = sum;
            }
    }
    UNROLLED (int v = 0; v < 12; v++) a |= sums[v];
    call.out[task] = vf_sum(vi_to_float(a));
}

static mz_status limit(mz_host *host, const mz_limit *call) {
    const size_t tasks = min_size(call->outputs, 16 * (size_t)host->threads);
    host->run(host, limit_task, &(limit_job){call, tasks}, tasks);
    return MZ_OK;
}
