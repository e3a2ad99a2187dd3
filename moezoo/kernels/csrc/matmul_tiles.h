/* A strip times tokens rounded to bfloat16, on AMX. Tokens are the left tiles, and a slice of the strip the right ones.

   Packed formats are widened to bfloat16 with their scales. Int8 tiles have twice the peak, but a scale for each group
   would force the sums out of the tiles after every half product. Here a square of four tiles of sums takes 64 loads
   and 4 stores for the 64 products of a slice. */
#pragma once
#include "matmul_bf16.h"
#include "tiles.h"

#ifdef HAS_TILES
/* Widening takes as many instructions as VNNI's products with 15 tokens, and the tiles as long as those with 6. */
enum { PACKED_TILE_TOKENS = 24 };

/* A group of a token, as one row of a tile. */
typedef vi lined_group;

/* Copies scattered tokens to [tile][group][TILE_ROWS]. The last token is repeated to fill its tile. */
static void line_up(const void *const *tokens, size_t count, size_t groups, lined_group *lined) {
    for (size_t t = 0; t < round_up(count, TILE_ROWS); t++) {
        const uint8_t *token = tokens[min_size(t, count - 1)];
        lined_group *out = lined + t / TILE_ROWS * groups * TILE_ROWS + t % TILE_ROWS;
        for (size_t group = 0; group < groups; group++)
            out[group * TILE_ROWS] = vi_load(token + group * TILE_ROW_BYTES);
    }
}

/* The same as multiply_pair_slices. */
NOINLINE void multiply_on_tiles(const mz_matrix *w, int transposed, size_t row, const lined_group *lined, size_t count,
                                float *out, float *slice, const uint8_t *next) {
    const size_t cols = input_count(w, transposed), groups = ceil_div(cols, MZ_GROUP);
    const size_t squares = ceil_div(count, SQUARE), col_bytes = transposed ? 0 : column_bytes(w);
    const tile_pair weights = {slice, MZ_STRIP * sizeof(float), TILE_ROW_BYTES, 2 * TILE_BYTES};
    open_tiles();
    for (size_t col = 0, depth; col < cols; col += depth) {
        float scales[MZ_STRIP];
        depth = expand_pair_slice(w, transposed, row, col, slice, scales);
        const size_t share = depth * col_bytes / squares;
        for (size_t first = 0; first < count; first += SQUARE, next += share) {
            const lined_group *x = lined + first * groups + col / MZ_GROUP * TILE_ROWS;
            _Alignas(64) float sums[SQUARE][SQUARE];
            prefetch(next, share);
            multiply_square((tile_pair){x, TILE_ROW_BYTES, groups * TILE_BYTES, TILE_BYTES}, weights, depth / MZ_GROUP,
                            count - first > TILE_ROWS, sums);
            for (size_t t = 0; t < min_size(SQUARE, count - first); t++)
                UNROLLED (int r = 0; r < MZ_STRIP; r += LANES) {
                    float *p = out + (first + t) * MZ_STRIP + r;
                    vf_store(p, vf_fma(vf_load(&sums[t][r]), vf_load(scales + r), col ? vf_load(p) : vf_set(0)));
                }
        }
    }
    close_tiles();
}
#endif
