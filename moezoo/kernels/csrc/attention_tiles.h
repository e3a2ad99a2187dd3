/* Rounded attention's two products on AMX. Keys, values, scores and weights lie as attention_block.h has them. */
#pragma once
#include "attention_quads.h"
#include "tiles.h"

#ifdef HAS_TILES
/* Queries are right tiles: [query / TILE_ROWS][word][query % TILE_ROWS]. `values` are the words from `word` on. */
INLINE void place_tile_words(float *queries, size_t words, size_t query, size_t word, vi values) {
    float *out = queries + (query / TILE_ROWS * words + word) * TILE_ROWS + query % TILE_ROWS;
    UNROLLED (int i = 0; i < LANES; i++) __builtin_memcpy(out + i * TILE_ROWS, (const int32_t *)&values + i, 4);
}

/* `depth` keys, in whole squares, by `count` queries. */
INLINE void score_on_tiles(const float *queries, size_t count, size_t words, const uint8_t *keys, size_t depth,
                           float *scores) {
    const size_t key_bytes = words * sizeof(float);
    const tile_pair right = {queries, TILE_ROW_BYTES, count > TILE_ROWS ? TILE_ROWS * key_bytes : 0, TILE_BYTES};
    const vi lane = vi_lane_index(), order = (lane >> 2) + (lane & 1) * LANES;
    for (size_t first = 0; first < depth; first += SQUARE) {
        _Alignas(64) float sums[SQUARE][SQUARE]; /* [key][query] */
        const tile_pair left = {keys + first * key_bytes, key_bytes, TILE_ROWS * key_bytes, TILE_ROW_BYTES};
        multiply_square(left, right, words / TILE_ROWS, 1, sums);
        for (size_t key = 0; key < SQUARE; key += QUAD, scores += TILE_LANES)
            for (size_t query = 0; query < count; query += VECTOR_QUERIES) {
                const size_t half = query / LANES * LANES;
                const __m512i own = (__m512i)(order + (int32_t)(query - half));
                const vf low = _mm512_permutex2var_ps(vf_load(&sums[key][half]), own, vf_load(&sums[key + 1][half]));
                const vf high =
                    _mm512_permutex2var_ps(vf_load(&sums[key + 2][half]), own, vf_load(&sums[key + 3][half]));
                vf_store(scores + query * QUAD, _mm512_mask_blend_ps(0xcccc, low, high));
            }
    }
}

/* Fades the sums of `count` queries, and adds `rows` weighted rows of words, in whole tiles. */
INLINE void sum_on_tiles(const float *weights, const float *fades, size_t count, const uint8_t *values,
                         size_t strip_bytes, size_t rows, float *out, size_t out_stride) {
    _Alignas(64) float plain[QUERY_TILE][KEY_BLOCK / 2], sums[SQUARE][SQUARE];
    for (size_t query = 0; query < round_up(count, TILE_ROWS); query++) /* the last is repeated to fill a tile */
        for (size_t row = 0; row < rows; row += QUAD) {
            const float *quad = weights + row / QUAD * TILE_LANES + min_size(query, count - 1) * QUAD;
            __builtin_memcpy(&plain[query][row], quad, QUAD_BYTES);
        }
    const tile_pair left = {plain, sizeof *plain, TILE_ROWS * sizeof *plain, TILE_ROW_BYTES};
    const size_t row_bytes = SUM_STRIP * sizeof(float);
    for (size_t c = 0; c < out_stride; c += SQUARE) {
        const uint8_t *start = values + c / SUM_STRIP * strip_bytes + c % SUM_STRIP * sizeof(float);
        const tile_pair right = {start, row_bytes, TILE_ROW_BYTES, TILE_ROWS * row_bytes};
        multiply_square(left, right, rows / TILE_ROWS, count > TILE_ROWS, sums);
        for (size_t query = 0; query < count; query++)
            UNROLLED (int i = 0; i < SQUARE; i += LANES) {
                float *p = out + query * out_stride + c + i;
                vf_store(p, vf_fma(vf_load(p), vf_set(fades[query * QUAD]), vf_load(&sums[query][i])));
            }
    }
}
#endif
