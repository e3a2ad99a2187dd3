/* The emulated CPU's whole program: make the calls of calls.h, and print their results on Bochs's debug port. */
#include "kernels.h"

static void print_text(const char *text) {
    while (*text) __asm__ volatile("outb %0, $0xe9" ::"a"(*text++));
}

static void print_line(const char *text) { print_text("@"), print_text(text), print_text("$\n"); }

static void print_bytes(const uint8_t *bytes, size_t count) {
    static const char DIGITS[] = "0123456789abcdef";
    print_text("@");
    for (size_t i = 0; i < count; i++) print_text((char[]){DIGITS[bytes[i] >> 4], DIGITS[bytes[i] & 15], 0});
    print_text("$\n");
}

/* Backwards, and on alternating threads' scratch: no task may depend on another. */
static void run(mz_host *host, mz_task *function, const void *job, size_t tasks) {
    while (tasks--) function(job, tasks, tasks % host->threads);
}

/* Full of NaNs, which expose a read of anything that was not written. */
static void *reserve(mz_host *host, size_t bytes) {
    volatile uint64_t *scratch = (uint64_t *)0x7000000;
    for (size_t i = 0; i < bytes / 8; i++) scratch[i] = -1;
    return (void)host, (void *)scratch;
}

static const mz_isa *best_isa(void) {
    int index = 0;
    while (mz_usable_isa(index + 1)) index++;
    return mz_usable_isa(index);
}

#define CALL(op, ...)                                                                                                  \
    do {                                                                                                               \
        static const mz_##op call = __VA_ARGS__;                                                                       \
        if (isa->op(&host, &call) != MZ_OK) return 1;                                                                  \
    } while (0)

__attribute__((section(".text.first"))) int main(void) {
    mz_host host = {2, run, reserve};
#include "calls.h"
    print_line("finished");
    return 0;
}
