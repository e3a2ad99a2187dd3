/* AMX: eight tiles of up to 16 rows by 64 bytes. A product adds left x right to a tile of 16 x 16 sums.

   The left tile is plain rows. A row of the right one has a word, four bytes of inputs, for each column of the sums.
   This is assembly because GCC 12's intrinsics do not say which memory they read. */
#pragma once
#include "common.h"

#ifdef HAS_TILES
enum {
    TILE_TOKENS = 5, /* from here on, tiles take over from vectors */
    TILE_ROWS = 16,
    TILE_ROW_BYTES = 64,
    TILE_BYTES = TILE_ROWS * TILE_ROW_BYTES,
    SQUARE = 2 * TILE_ROWS, /* four tiles of sums */
};

#define TILE_LOAD(n, p, stride)                                                                                        \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #n::"r"(p), "r"((size_t)(stride)) : "memory")
#define TILE_STORE(n, p, stride)                                                                                       \
    __asm__ volatile("tilestored %%tmm" #n ", (%0,%1,1)" ::"r"(p), "r"((size_t)(stride)) : "memory")
#define TILE_ZERO(n) __asm__ volatile("tilezero %%tmm" #n::)
#define TILE_PRODUCT(op, sums, left, right) __asm__ volatile(#op " %%tmm" #right ", %%tmm" #left ", %%tmm" #sums::)

typedef struct {
    _Alignas(64) uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_shapes;

_Static_assert(sizeof(tile_shapes) == 64, "as ldtilecfg reads it");

/* Tiles 0 to 3 hold sums, 4 and 5 are left, and 6 and 7 right.
   For each task anew: the threads are torch's too, and its own AMX code sets other shapes. */
INLINE void open_tiles(void) {
    static const tile_shapes SHAPES = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" ::"m"(SHAPES));
}

INLINE void close_tiles(void) { __asm__ volatile("tilerelease" ::); }

/* Two tiles for each step of a product. All counts are bytes. */
typedef struct {
    const void *start;
    size_t stride, to_second, to_next_step;
} tile_pair;

/* sums = left x right in bfloat16. Unless `is_tall`, only the first left tile is read, for the upper half. */
INLINE void multiply_square(tile_pair left, tile_pair right, size_t steps, int is_tall, float sums[SQUARE][SQUARE]) {
    TILE_ZERO(0);
    TILE_ZERO(1);
    TILE_ZERO(2);
    TILE_ZERO(3);
    for (const uint8_t *a = left.start, *b = right.start; steps--; a += left.to_next_step, b += right.to_next_step) {
        TILE_LOAD(4, a, left.stride);
        TILE_LOAD(6, b, right.stride);
        TILE_PRODUCT(tdpbf16ps, 0, 4, 6);
        TILE_LOAD(7, b + right.to_second, right.stride);
        TILE_PRODUCT(tdpbf16ps, 1, 4, 7);
        if (!is_tall) continue;
        TILE_LOAD(5, a + left.to_second, left.stride);
        TILE_PRODUCT(tdpbf16ps, 2, 5, 6);
        TILE_PRODUCT(tdpbf16ps, 3, 5, 7);
    }
    TILE_STORE(0, &sums[0][0], sizeof *sums);
    TILE_STORE(1, &sums[0][TILE_ROWS], sizeof *sums);
    if (!is_tall) return;
    TILE_STORE(2, &sums[TILE_ROWS][0], sizeof *sums);
    TILE_STORE(3, &sums[TILE_ROWS][TILE_ROWS], sizeof *sums);
}
#endif
