/* Helpers that every op shares, built on the vector header. */
#pragma once
#include "vector_types.h"

#define MINUS_INFINITY (-__builtin_inff())

INLINE size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
/* Before Ice Lake, Intel divides 64-bit numbers four times as slowly. */
INLINE size_t quotient(size_t a, size_t b) { return (uint64_t)(a | b) >> 32 ? a / b : (uint32_t)a / (uint32_t)b; }
INLINE size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
INLINE size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }

/* Where the index-th of `parts` nearly equal shares of `total` starts: 13 in two is 6 + 7, not 12 + 1. */
INLINE size_t share_start(size_t total, size_t parts, size_t index) { return quotient(total * index, parts); }

/* Turns a count from 1 to `most` into a constant, so that CALL(count) keeps its sums in registers. */
#define COUNT_CASE(n, most, CALL)                                                                                      \
    case n:                                                                                                            \
        if (n <= (most)) {                                                                                             \
            CALL((n <= (most) ? n : 1));                                                                               \
        }                                                                                                              \
        break;
#define WITH_CONSTANT_COUNT(count, most, CALL)                                                                         \
    switch (count) {                                                                                                   \
        COUNT_CASE(1, most, CALL)                                                                                      \
        COUNT_CASE(2, most, CALL)                                                                                      \
        COUNT_CASE(3, most, CALL)                                                                                      \
        COUNT_CASE(4, most, CALL)                                                                                      \
        COUNT_CASE(5, most, CALL)                                                                                      \
        COUNT_CASE(6, most, CALL)                                                                                      \
        COUNT_CASE(7, most, CALL)                                                                                      \
        COUNT_CASE(8, most, CALL)                                                                                      \
        COUNT_CASE(9, most, CALL)                                                                                      \
        COUNT_CASE(10, most, CALL)                                                                                     \
    }

/* Scratch is carved twice: with no base to count the bytes, then from the block that the host reserved. */
typedef struct {
    uint8_t *base;
    size_t used;
} arena;

INLINE void *carve(arena *memory, size_t bytes) {
    const size_t start = memory->used;
    memory->used += round_up(bytes, 64);
    return memory->base ? memory->base + start : NULL;
}

INLINE int reserve_counted(mz_host *host, arena *memory) {
    *memory = (arena){host->reserve(host, memory->used), 0};
    return memory->base != NULL;
}

/* Waking the other threads costs more than they save on a few thousand values. */
static void run_light(mz_host *host, mz_task *function, const void *job, size_t tasks, size_t values) {
    if (values >= 32768) {
        host->run(host, function, job, tasks);
        return;
    }
    for (size_t task = 0; task < tasks; task++) function(job, task, 0);
}

INLINE vi vi_broadcast(const void *four_bytes) {
    int32_t bits;
    __builtin_memcpy(&bits, four_bytes, 4);
    return vi_set(bits);
}

INLINE vi vi_lane_index(void) {
    static const int32_t INDEX[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vi_load(INDEX);
}

NOINLINE vi vi_load_bytes(const void *p, size_t bytes) {
    uint8_t padded[sizeof(vi)] = {0};
    for (size_t i = 0; i < bytes; i++) padded[i] = ((const uint8_t *)p)[i];
    return vi_load(padded);
}

/* Loads and stores that touch only the `left` floats before the end of a row. Missing lanes read as zero. */
INLINE vf vf_load_upto(const float *p, size_t left) {
    return left >= LANES ? vf_load(p) : (vf)vi_load_bytes(p, left * sizeof(float));
}

INLINE void vf_store_upto(float *p, vf v, size_t left) {
    if (left >= LANES) {
        vf_store(p, v);
        return;
    }
    float lanes[LANES];
    vf_store(lanes, v);
    for (size_t i = 0; i < left; i++) p[i] = lanes[i];
}

INLINE float vf_sum(vf v) {
    float sums[4];
    vf_sum4(sums, (vf[4]){v, v, v, v});
    return sums[0];
}

INLINE vi vi_swap_lanes(vi v, const int distance) {
#ifdef __clang__
    vi swapped;
    UNROLLED (int i = 0; i < LANES; i++) swapped[i] = v[i ^ distance];
    return swapped;
#else
    return __builtin_shuffle(v, vi_lane_index() ^ distance);
#endif
}

/* The largest lane, in every lane. */
INLINE vi vi_spread_max(vi v) {
    UNROLLED (int step = 0; step < __builtin_ctz(LANES); step++) v = vi_max(v, vi_swap_lanes(v, 1 << step));
    return v;
}

INLINE vf vf_spread_max(vf v) {
    UNROLLED (int step = 0; step < __builtin_ctz(LANES); step++) v = vf_max(v, (vf)vi_swap_lanes((vi)v, 1 << step));
    return v;
}

/* Adding this leaves a float's nearest integer in its low bits, for magnitudes below 2^22. */
#define ROUNDER 0x1.8p23f

INLINE vf vf_round(vf x) { return x + ROUNDER - ROUNDER; }
INLINE vi vf_to_int(vf x) { return __builtin_convertvector(x, vi); }

/* At least 1e-30, and rounded to bfloat16, with ties to even. */
INLINE vf as_scale(vf step) {
    const vu bits = (vu)vf_max(vf_set(1e-30f), step);
    return (vf)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

/* Relative error below 3e-7. Exactly 0 below -87.7 and infinite above 88.4; NaN stays NaN. */
INLINE vf vf_exp(vf x) {
    x = vf_min(vf_set(88.7f), vf_max(vf_set(-88.f), x));
    const vf rounded = vf_fma(x, vf_set(1.44269504f), vf_set(ROUNDER)), n = rounded - ROUNDER;
    /* r = x - n ln 2, with ln 2 in two parts so that the first product is exact */
    const vf r = vf_fma(n, vf_set(2.12194440e-4f), vf_fma(n, vf_set(-0.693359375f), x));
    static const float TAYLOR[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
    vf series = vf_set(1.f / 5040);
    UNROLLED (int i = 0; i < 7; i++) series = vf_fma(series, r, vf_set(TAYLOR[i]));
    return series * (vf)(((vu)rounded + 127) << 23);
}

INLINE vf vf_sigmoid(vf x) { return 1.f / (1.f + vf_exp(-x)); }

/* x / 2 * (1 + tanh(y)) is x * sigmoid(2y), where y = sqrt(2 / pi) * (x + 0.044715 x^3). */
INLINE vf vf_gelu(vf x) { return x * vf_sigmoid(x * vf_fma(x * x, vf_set(0.0713548163f), vf_set(1.59576912f))); }
