/* Threads and memory for the ops. OpenMP shares torch's pool, so the two never spin against each other. */
#include <omp.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "kernels.h"

static const double POLL_SECONDS = 0.1;

/* Read before every task, so the cheap clock that moves in ticks. */
static double now(void) {
    struct timespec time;
#ifdef CLOCK_MONOTONIC_COARSE
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Only the calling thread asks; the others see its answer. */
static int should_stop(mz_process_host *host, int thread) {
    if (thread == 0 && !host->stopped && now() > host->next_poll) {
        __atomic_store_n(&host->stopped, host->interrupted() != 0, __ATOMIC_RELAXED);
        host->next_poll = now() + POLL_SECONDS;
    }
    return __atomic_load_n(&host->stopped, __ATOMIC_RELAXED);
}

/* Each thread starts on its own run of consecutive tasks, which keeps its weight reads sequential,
   and then helps with what is left of the others' runs. */
static void run(mz_host *base, mz_task *function, const void *job, size_t tasks) {
    mz_process_host *host = (mz_process_host *)base;
    const int threads = base->threads;
    if (threads == 1 || tasks <= 1) {
        for (size_t task = 0; task < tasks && !should_stop(host, 0); task++) function(job, task, 0);
        return;
    }
    struct {
        _Alignas(64) atomic_size_t next;
        size_t end;
    } runs[threads];
    for (int i = 0; i < threads; i++) {
        atomic_init(&runs[i].next, tasks * i / threads);
        runs[i].end = tasks * (i + 1) / threads;
    }
    /* Always the whole team: libgomp ends and restarts threads when the size changes. */
#pragma omp parallel num_threads(threads)
    for (int thread = omp_get_thread_num(), i = 0; i < threads; i++) {
        const int owner = (thread + i) % threads;
        while (atomic_load_explicit(&runs[owner].next, memory_order_relaxed) < runs[owner].end &&
               !should_stop(host, thread)) {
            const size_t task = atomic_fetch_add_explicit(&runs[owner].next, 1, memory_order_relaxed);
            if (task < runs[owner].end) function(job, task, thread);
        }
    }
}

static void *reserve(mz_host *base, size_t bytes) {
    mz_process_host *host = (mz_process_host *)base;
    if (!host->memory || bytes > host->memory_bytes) {
        free(host->memory);
        host->memory = malloc(bytes + 63), host->memory_bytes = bytes;
    }
    return host->memory ? (void *)(((uintptr_t)host->memory + 63) & ~(uintptr_t)63) : NULL;
}

mz_process_host mz_open_host(int threads, int (*interrupted)(void)) {
    return (mz_process_host){{threads, run, reserve}, interrupted, now() + POLL_SECONDS, 0, NULL, 0};
}

void mz_close_host(mz_process_host *host) { free(host->memory); }
