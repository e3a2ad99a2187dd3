/* A sum over one host's ranks in microseconds, where gloo takes a millisecond.

   Each rank writes its part and then its count of rounds. Two slots a rank alternate, so that a part is not
   overwritten while a slower rank still reads it. A rank also locks one byte of the file, until it dies. */
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "kernels.h"

enum { SLOT_FLOATS = 1 << 18 };
static const double SPIN_SECONDS = 5e-3;

typedef struct {
    _Alignas(64) _Atomic uint64_t round;
    size_t sizes[2];
    _Alignas(64) float slots[2][SLOT_FLOATS];
} mailbox;

size_t mz_shared_bytes(int ranks) { return ranks * sizeof(mailbox); }

static int has_ended(const mz_ranks *ranks, int rank) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
    return fcntl(ranks->descriptor, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

static mz_status wait_for(mz_process_host *host, const mz_ranks *ranks, int rank, uint64_t round) {
    const mailbox *other = (mailbox *)ranks->memory + rank;
    for (const double start = mz_seconds(); other->round < round && !host->stopped;) {
        const double waited = mz_seconds() - start;
        if (waited < SPIN_SECONDS) {
            sched_yield();
            continue;
        }
        usleep(200);
        if (has_ended(ranks, rank) && other->round < round) return MZ_RANK_STOPPED;
        if (waited > ranks->timeout) return MZ_RANK_SILENT;
        host->stopped = host->interrupted() != 0;
    }
    return MZ_OK;
}

/* `count` floats from `first` on, of the rows in which this rank's part stands among zeros. */
static void write_part(const mz_rank_sum *call, size_t first, size_t count, float *slot) {
    if (call->columns < call->width) memset(slot, 0, count * sizeof(float));
    for (size_t row = first / call->width; row * call->width < first + count; row++) {
        const size_t own = row * call->width + call->start, end = own + call->columns;
        const size_t from = own > first ? own : first, to = end < first + count ? end : first + count;
        if (from < to)
            memcpy(slot + from - first, call->x + row * call->columns + from - own, (to - from) * sizeof(float));
    }
}

static void add(float *restrict total, const float *restrict part, size_t count) {
    size_t i = 0;
    for (; i + 16 <= count; i += 16) /* a fixed length, which the compiler turns into vectors */
        for (int lane = 0; lane < 16; lane++) total[i + lane] += part[i + lane];
    for (; i < count; i++) total[i] += part[i];
}

mz_status mz_sum_over_ranks(mz_host *base, const mz_rank_sum *call) {
    mz_process_host *host = (mz_process_host *)base;
    const mz_ranks *ranks = &call->ranks;
    mailbox *const boxes = ranks->memory, *const own = boxes + ranks->rank;
    const size_t size = call->rows * call->width;
    for (size_t first = 0; first < size; first += SLOT_FLOATS) {
        const size_t count = size - first < SLOT_FLOATS ? size - first : SLOT_FLOATS;
        const uint64_t round = own->round + 1, side = round % 2;
        write_part(call, first, count, own->slots[side]);
        own->sizes[side] = size;
        own->round = round;
        for (int rank = 0; rank < ranks->size; rank++) { /* in one order, so that all get the same bits */
            host->awaited_rank = rank, host->timeout = ranks->timeout;
            const mz_status status = wait_for(host, ranks, rank, round);
            if (status != MZ_OK || host->stopped) return status;
            if (boxes[rank].sizes[side] != size) return MZ_RANK_UNLIKE;
            if (rank) add(call->out + first, boxes[rank].slots[side], count);
            else memcpy(call->out + first, boxes[0].slots[side], count * sizeof(float));
        }
    }
    return MZ_OK;
}
