/* The emulated CPU's whole program: make the calls of calls.h, and print their results as lines of text. */
#include "kernels.h"

#ifdef __x86_64__ /* in Bochs, which has loaded the data, and has a debug port */
static void start(void) {}

static void print_text(const char *text) {
    while (*text) __asm__ volatile("outb %0, $0xe9" ::"a"(*text++));
}
#else
#include <stdio.h>
#include <sys/mman.h>

#include "others.h"

static void start(void) {
    enum { DATA = 0xC00000, END = 0x8000000 };
    void *data = mmap((void *)DATA, END - DATA, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fread(data, 1, END - DATA, fopen("data.bin", "rb"));
    setvbuf(stdout, NULL, _IOLBF, 0);
}

static void print_text(const char *text) { fputs(text, stdout); }
#endif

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
    start();
#include "calls.h"
    print_line("finished");
    return 0;
}
