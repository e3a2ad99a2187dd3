/* Threads and memory for the ops. The threads are torch's, so the two never spin against each other. */
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"

typedef void thread_body(void *context, int thread);

#ifdef _OPENMP /* GCC's runtime, which torch has already loaded */
#include <omp.h>
#include <pthread.h>

/* Always the whole team: libgomp ends and restarts threads when the size changes. */
static void on_threads(int threads, thread_body *body, void *context) {
#pragma omp parallel num_threads(threads)
    body(context, omp_get_thread_num());
}

/* A forked child has none of OpenMP's threads, and would wait for them for ever. Both sides start new ones. */
static void release_threads(void) { omp_pause_resource_all(omp_pause_soft); }
__attribute__((constructor)) static void prepare_for_forks(void) { pthread_atfork(release_threads, NULL, NULL); }

int mz_borrow_threads(mz_parallel_for *parallel_for) { return (void)parallel_for, 0; }
#else /* a second OpenMP runtime would compete with torch's, and on macOS it aborts */
static mz_parallel_for *torch_parallel_for;

typedef struct {
    thread_body *body;
    void *context;
} thread_call;

/* With fewer threads than asked for, one gets several numbers. It takes the first; the others' tasks are stolen. */
static void run_chunk(int64_t first, int64_t end, void *context) {
    const thread_call *call = context;
    (void)end;
    call->body(call->context, (int)first);
}

static void on_threads(int threads, thread_body *body, void *context) {
    if (torch_parallel_for) torch_parallel_for(0, threads, 1, run_chunk, &(thread_call){body, context});
    else body(context, 0);
}

int mz_borrow_threads(mz_parallel_for *parallel_for) { return torch_parallel_for = parallel_for, 1; }
#endif

#if defined(__linux__) && defined(__x86_64__)
#include <sys/syscall.h>

int mz_request_tiles(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, TILE_DATA) == 0;
}
#else
int mz_request_tiles(void) { return 0; }
#endif

static const double POLL_SECONDS = 0.1;
static const double TURN_SECONDS = 1e-3; /* under a time slice of Linux; see serve */
enum {
    CLAIM_PARTS = 8, /* a claim takes this fraction of what is left of a run, so the last ones are single tasks */
    SPINS = 1024,    /* between offers of the core to another thread */
};

double mz_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Read before every task, so the cheap clock that moves in ticks. */
static double now(void) {
#ifdef CLOCK_MONOTONIC_COARSE
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
#else
    return mz_seconds();
#endif
}

/* Only the calling thread asks; the others see its answer. */
static int should_stop(mz_process_host *host, int thread) {
    if (thread == 0 && !host->stopped && now() > host->next_poll) {
        __atomic_store_n(&host->stopped, host->interrupted() != 0, __ATOMIC_RELAXED);
        host->next_poll = now() + POLL_SECONDS;
    }
    return __atomic_load_n(&host->stopped, __ATOMIC_RELAXED);
}

/* One thread's run of consecutive tasks. The other fields may be read only by a thread that holds some of the tasks:
   until those are done the op cannot end, so nothing replaces them. */
typedef struct {
    _Alignas(64) _Atomic uint64_t range; /* the first task that is left, and in the upper half their end */
    mz_task *function;
    const void *job;
    size_t base; /* where the range counts from */
} lane;

struct mz_team {
    mz_process_host *host;
    void (*body)(void *); /* of mz_with_team, with its context */
    void *context;
    lane *lanes;
    int threads;
    atomic_int dismissed;
    _Alignas(64) atomic_size_t done; /* tasks, over all ops so far */
    _Alignas(64) size_t given;       /* likewise; only the calling thread uses it */
};

/* The owner takes tasks from the front, which keeps its weight reads sequential, and helpers from the back.
   They take several at a time, since an atomic update waits for all of the thread's stores. */
static size_t drain(mz_process_host *host, lane *from, int thread, int own) {
    size_t done = 0;
    uint64_t range = atomic_load_explicit(&from->range, memory_order_relaxed);
    for (uint64_t first, end; (first = (uint32_t)range) < (end = range >> 32);) {
        const uint64_t count = (end - first + CLAIM_PARTS - 1) / CLAIM_PARTS;
        const uint64_t rest = own ? range + count : range - (count << 32);
        if (!atomic_compare_exchange_weak(&from->range, &range, rest)) continue;
        mz_task *const function = from->function;
        const void *const job = from->job;
        const size_t start = from->base + (own ? first : end - count);
        for (size_t i = 0; i < count && !should_stop(host, thread); i++) function(job, start + i, thread);
        done += count, range = rest;
    }
    return done;
}

static void work(void *context, int thread) {
    struct mz_team *team = context;
    for (int i = 0; i < team->threads; i++) {
        const size_t done = drain(team->host, &team->lanes[(thread + i) % team->threads], thread, i == 0);
        if (done) atomic_fetch_add_explicit(&team->done, done, memory_order_release);
    }
}

static void share_out(struct mz_team *team, mz_task *function, const void *job, size_t base, uint64_t tasks) {
    team->given += tasks;
    for (int i = 0; i < team->threads; i++) {
        lane *to = &team->lanes[i];
        const uint64_t first = tasks * i / team->threads, end = tasks * (i + 1) / team->threads;
        to->function = function, to->job = job, to->base = base;
        atomic_store_explicit(&to->range, first | end << 32, memory_order_release);
    }
}

/* The thread that is awaited may need this very core. */
static void wait_a_little(unsigned *spins) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    if (++*spins % SPINS == 0) sched_yield();
}

/* A thread that is preempted while it holds tasks stalls the op for a whole time slice. So a worker offers its core
   between ops, when it holds none, before the OS would take it. If nobody wants the core, that is one system call. */
static void serve(struct mz_team *team, int thread) {
    double turn_end = mz_seconds() + TURN_SECONDS;
    for (unsigned spins = 0; !atomic_load_explicit(&team->dismissed, memory_order_relaxed);) {
        const uint64_t range = atomic_load_explicit(&team->lanes[thread].range, memory_order_relaxed);
        if ((uint32_t)range == range >> 32) {
            wait_a_little(&spins);
            continue;
        }
        work(team, thread), spins = 0;
        if (mz_seconds() > turn_end) sched_yield(), turn_end = mz_seconds() + TURN_SECONDS;
    }
}

static void lead_or_serve(void *context, int thread) {
    struct mz_team *team = context;
    if (thread) {
        serve(team, thread);
        return;
    }
    team->body(team->context);
    atomic_store_explicit(&team->dismissed, 1, memory_order_relaxed);
}

/* Runs `body` on the calling thread, inside one parallel region. Its ops then end when their tasks are done, whether
   or not every thread came. The others spin between ops, so `body` should do little but call ops on this host. */
void mz_with_team(mz_process_host *host, void (*body)(void *), void *context) {
    const int threads = host->base.threads;
    if (threads == 1 || host->team) {
        body(context);
        return;
    }
    lane lanes[threads];
    for (int i = 0; i < threads; i++) atomic_init(&lanes[i].range, 0);
    struct mz_team team = {.host = host, .body = body, .context = context, .lanes = lanes, .threads = threads};
    host->team = &team;
    on_threads(threads, lead_or_serve, &team);
    host->team = NULL;
}

static void run_part(mz_process_host *host, mz_task *function, const void *job, size_t base, size_t tasks) {
    struct mz_team *team = host->team;
    if (team) {
        share_out(team, function, job, base, tasks);
        work(team, 0);
        for (unsigned spins = 0; atomic_load_explicit(&team->done, memory_order_acquire) != team->given;)
            wait_a_little(&spins);
        return;
    }
    lane lanes[host->base.threads];
    struct mz_team once = {.host = host, .lanes = lanes, .threads = host->base.threads};
    share_out(&once, function, job, base, tasks);
    on_threads(once.threads, work, &once);
}

static void run(mz_host *base, mz_task *function, const void *job, size_t tasks) {
    mz_process_host *host = (mz_process_host *)base;
    if (base->threads == 1 || tasks <= 1) {
        for (size_t task = 0; task < tasks && !should_stop(host, 0); task++) function(job, task, 0);
        return;
    }
    for (size_t first = 0; first < tasks; first += UINT32_MAX)
        run_part(host, function, job, first, tasks - first < UINT32_MAX ? tasks - first : UINT32_MAX);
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
    return (mz_process_host){{threads, run, reserve}, interrupted, .next_poll = now() + POLL_SECONDS};
}

void mz_close_host(mz_process_host *host) { free(host->memory); }
