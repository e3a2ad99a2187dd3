/* Threads and memory for the ops. OpenMP shares torch's pool, so the two never spin against each other. */
#include <stdatomic.h>
#include <stdlib.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "kernels.h"

/* Each thread starts on its own run of consecutive tasks, which keeps its weight reads sequential,
   and then helps with what is left of the others' runs. */
static void run(const mz_host *host, mz_task *function, const void *job, size_t tasks) {
#ifdef _OPENMP
    const int threads = host->threads;
    if (threads > 1 && tasks > 1) {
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
            while (atomic_load_explicit(&runs[owner].next, memory_order_relaxed) < runs[owner].end) {
                const size_t task = atomic_fetch_add_explicit(&runs[owner].next, 1, memory_order_relaxed);
                if (task < runs[owner].end) function(job, task, thread);
            }
        }
        return;
    }
#endif
    (void)host;
    for (size_t task = 0; task < tasks; task++) function(job, task, 0);
}

static void *reserve(mz_host *host, size_t bytes) {
    host->memory = malloc(bytes + 63);
    return host->memory ? (void *)(((uintptr_t)host->memory + 63) & ~(uintptr_t)63) : NULL;
}

mz_host mz_open_host(int threads) { return (mz_host){threads, run, reserve, NULL}; }

void mz_close_host(mz_host *host) { free(host->memory); }
