/* Some queries by one block of keys: the arithmetic of attention, in float32 or with bfloat16 inputs.

   A quad of a query meets a quad of a key, so four queries fill the widest vector, and neither keys nor values are
   transposed. The scores come out as four keys to a query's quad, where the softmax needs no sum across a vector.

   Scores count in powers of two, and weights are relative to a whole power near the largest score so far. Fading a sum
   then changes only its exponent. As each sum also goes on from key to key, the size of a block changes no bit. */
#pragma once
#include "attention_quads.h"
#include "attention_tiles.h"
#include "formats.h"

enum {
    QUERY_BLOCK = 192,   /* share the cost of converting a block of keys */
    KEY_STEP = 2 * QUAD, /* the keys of a quad of rounded words */
};

/* One thread's work in hand. Each of the lists for queries has a quad for each. */
typedef struct {
    _Alignas(64) float scores[KEY_BLOCK / QUAD * TILE_LANES]; /* [key / 4][query][key % 4]; then weights, as words */
    float fades[TILE_LANES];
    float largest[QUERY_BLOCK * QUAD], totals[QUERY_BLOCK * QUAD]; /* a total is the sum of its quad */
    int32_t starts[QUERY_BLOCK * QUAD], ends[QUERY_BLOCK * QUAD];  /* of the keys that a query sees; never falling */
    const uint8_t *key_rows[KEY_BLOCK], *value_rows[KEY_BLOCK];
    size_t count, width, value_width;
    size_t words, sum_stride; /* of a query or a key, and of a query's sums; both padded */
    float *queries;           /* words [query / VECTOR_QUERIES][word / 4][query % VECTOR_QUERIES][word % 4] */
    float *keys;              /* words [key][word] */
    float *values;            /* words [strip][key, and one spare][channel]; a pair is keys k and k + 4 */
    float *sums;              /* [query][channel] */
    float *partials;          /* for each query, of the segments before this one; see attention.h */
} attention_space;

/* A block's keys or values, as the tiles read them: words of float32 or bfloat16, or float16 in place.
   Meanwhile the next block's rows are prefetched, evenly: a burst would stall the arithmetic. */
typedef struct {
    const uint8_t *data;
    size_t row_bytes, strip_bytes;
    const uint8_t *ahead;
    size_t ahead_bytes;
} block_rows;

INLINE block_rows skip_rows(block_rows rows, size_t count) {
    rows.data += count * rows.row_bytes;
    return rows;
}

/* A block is padded to whole steps of so many keys. */
INLINE size_t key_padding(const int rounded) { return rounded && ROUNDS_ON_TILES ? 32 : KEY_STEP; }

INLINE size_t word_bytes(mz_format format) { return format == MZ_FLOAT16 ? 2 : 4; }

#define NO_SCORE (-__FLT_MAX__ / 2) /* the largest before any key: finite, and above that of a hidden key */

/* 2^n for a whole n up to 127, and exactly 0 below -126. */
INLINE vf vf_power_of_two(vf n) { return (vf)((vu)(vf_max(vf_set(-127.f), n) + (ROUNDER + 127)) << 23); }

/* 2^(score - largest), whose digits do not depend on `largest`. The relative error is below 3e-7 or, if `rough`, 6e-5.
 */
INLINE vf weight_of(const int rough, vf score, vf largest) {
    static const float TAYLOR[] = {
        1.f, 6.93147181e-1f, 2.40226507e-1f, 5.55041087e-2f, 9.61812911e-3f, 1.33335581e-3f, 1.54035304e-4f};
    const int degree = rough ? 4 : 6;
    const vf whole = vf_nearest(score), fraction = score - whole;
    vf series = vf_set(TAYLOR[degree]);
    UNROLLED (int i = degree - 1; i >= 0; i--) series = vf_fma(series, fraction, vf_set(TAYLOR[i]));
    return series * vf_power_of_two(whole - largest);
}

INLINE void place_query(const int rounded, attention_space *space, size_t index, const float *query, float scale) {
    float *out =
        space->queries + index / VECTOR_QUERIES * VECTOR_QUERIES * space->words + index % VECTOR_QUERIES * QUAD;
    for (size_t word = 0; word < space->words; word += LANES) {
        const size_t c = word * word_values(rounded);
        const vi words =
            words_along(rounded, load_floats_upto(MZ_FLOAT32, (const uint8_t *)query, c, space->width) * scale,
                        load_floats_upto(MZ_FLOAT32, (const uint8_t *)query, c + LANES, space->width) * scale);
#ifdef HAS_TILES
        if (rounded) {
            place_tile_words(space->queries, space->words, index, word, words);
            continue;
        }
#endif
        UNROLLED (int i = 0; i < LANES; i += QUAD)
            __builtin_memcpy(out + (word + i) * VECTOR_QUERIES, (const int32_t *)&words + i, QUAD_BYTES);
    }
}

/* Without `ragged`, the rows fill whole vectors. */
INLINE vf load_channels(mz_format format, const int ragged, const uint8_t *row, size_t c, size_t width) {
    return ragged ? load_floats_upto(format, row, c, width) : load_floats(format, row, c);
}

/* Converting takes about as long as one tile of queries, and so prefetches half of the next block: `pace` a row. */
typedef struct {
    const uint8_t *ahead;
    size_t pace;
} prefetching;

INLINE prefetching take_half(block_rows *rows, size_t depth) {
    const prefetching half = {rows->ahead, quotient(rows->ahead_bytes / 2, depth)};
    rows->ahead += depth * half.pace, rows->ahead_bytes -= depth * half.pace;
    return half;
}

INLINE void convert_keys(const int rounded, mz_format format, const int ragged, attention_space *space, size_t depth,
                         prefetching next) {
    const size_t words = space->words, width = space->width;
    float *out = space->keys;
    for (size_t key = 0; key < depth; key++) {
        const uint8_t *row = space->key_rows[key];
        prefetch(next.ahead + key * next.pace, next.pace);
        for (size_t c = 0; c < words * word_values(rounded); c += LANES * word_values(rounded), out += LANES) {
            const vf first = load_channels(format, ragged, row, c, width);
            const vf second = rounded ? load_channels(format, ragged, row, c + LANES, width) : first;
            vf_store(out, (vf)words_along(rounded, first, second));
        }
    }
}

INLINE void convert_values(const int rounded, mz_format format, const int ragged, attention_space *space, size_t depth,
                           prefetching next) {
    const size_t rows = depth / word_values(rounded), width = space->value_width, stride = space->sum_stride;
    const size_t pace = next.pace * word_values(rounded);
    float *const values = space->values;
    for (size_t k = 0; k < rows; k++) {
        const size_t key = rounded ? k / QUAD * KEY_STEP + k % QUAD : k;
        const uint8_t *row = space->value_rows[key], *partner = space->value_rows[rounded ? key + QUAD : key];
        float *out = values + k * SUM_STRIP;
        prefetch(next.ahead + k * pace, pace);
        for (size_t c = 0; c < stride; c += SUM_STRIP, out += (rows + 1) * SUM_STRIP)
            UNROLLED (int i = 0; i < SUM_STRIP; i += LANES) {
                const vf first = load_channels(format, ragged, row, c + i, width);
                const vf second = rounded ? load_channels(format, ragged, partner, c + i, width) : first;
                vf_store(out + i, (vf)words_across(rounded, first, second));
            }
    }
}

INLINE void convert_held_keys(const int rounded, mz_format format, attention_space *space, size_t depth,
                              prefetching next) {
    if (space->width < space->words * word_values(rounded)) convert_keys(rounded, format, 1, space, depth, next);
    else convert_keys(rounded, format, 0, space, depth, next);
}

INLINE void convert_held_values(const int rounded, mz_format format, attention_space *space, size_t depth,
                                prefetching next) {
    if (space->value_width < space->sum_stride) convert_values(rounded, format, 1, space, depth, next);
    else convert_values(rounded, format, 0, space, depth, next);
}

/* Turns the listed rows into words. The last is repeated to fill a step; no query sees those copies. */
INLINE void convert_block(const int rounded, attention_space *space, mz_format key_format, mz_format value_format,
                          size_t depth, block_rows *keys, block_rows *values) {
    for (; depth % key_padding(rounded); depth++) {
        space->key_rows[depth] = space->key_rows[depth - 1];
        space->value_rows[depth] = space->value_rows[depth - 1];
    }
    const prefetching next_keys = take_half(keys, depth), next_values = take_half(values, depth);
    if (!rounded && key_format == MZ_FLOAT32) convert_keys(0, MZ_FLOAT32, 1, space, depth, next_keys);
    else if (key_format == MZ_BLOCKS) convert_held_keys(rounded, MZ_BLOCKS, space, depth, next_keys);
    else convert_held_keys(rounded, MZ_FLOAT16, space, depth, next_keys);
    if (!rounded && value_format == MZ_FLOAT32) convert_values(0, MZ_FLOAT32, 1, space, depth, next_values);
    else if (value_format == MZ_BLOCKS) convert_held_values(rounded, MZ_BLOCKS, space, depth, next_values);
    else convert_held_values(rounded, MZ_FLOAT16, space, depth, next_values);
    keys->data = (const uint8_t *)space->keys, keys->row_bytes = space->words * sizeof(float);
    values->data = (const uint8_t *)space->values, values->row_bytes = SUM_STRIP * sizeof(float);
    values->strip_bytes = (depth / word_values(rounded) + 1) * values->row_bytes;
}

/* `count` vectors of queries by `depth` keys, four at a time. `format` is that of a `block_rows`. */
INLINE void score_tile(mz_format format, const int count, const float *queries, const uint8_t *keys, size_t key_bytes,
                       size_t words, size_t depth, float *scores, const uint8_t *ahead, size_t pace) {
    for (size_t key = 0; key < depth; key += QUAD, keys += QUAD * key_bytes, scores += TILE_LANES) {
        vf sums[SCORE_VECTORS][QUAD];
        UNROLLED (int v = 0; v < count; v++)
            UNROLLED (int k = 0; k < QUAD; k++) sums[v][k] = vf_set(0);
        size_t word = 0;
        do {
            __builtin_prefetch(ahead, 0, 2);
            ahead += pace;
            vi inputs[SCORE_VECTORS];
            UNROLLED (int v = 0; v < count; v++) inputs[v] = vi_load(queries + (v * words + word) * VECTOR_QUERIES);
            UNROLLED (int k = 0; k < QUAD; k++) {
                const uint8_t *p = keys + k * key_bytes + word * word_bytes(format);
                const vi quad = format == MZ_FLOAT16 ? (vi)vf_broadcast_halves(p) : vi_broadcast_quad(p);
                UNROLLED (int v = 0; v < count; v++)
                    sums[v][k] = multiply_words(format == MZ_BFLOAT16, sums[v][k], inputs[v], quad);
            }
        } while ((word += QUAD) < words);
        UNROLLED (int v = 0; v < count; v++) vf_store(scores + v * LANES, vf_sum_quads(sums[v]));
    }
}

/* Turns the scores of the vector of queries at `lane`, for the keys from `key` on, into weights. */
INLINE vf softmax_step(const int rounded, attention_space *space, size_t lane, float *scores, int32_t key,
                       size_t depth) {
    const size_t length = depth / QUAD * TILE_LANES;
    if (space->starts[lane + LANES - 1] > key || space->ends[lane] < key + (int32_t)depth) {
        const vi starts = vi_load(space->starts + lane), ends = vi_load(space->ends + lane);
        vi keys = (vi_lane_index() & (QUAD - 1)) + key;
        for (size_t i = 0; i < length; i += TILE_LANES, keys += QUAD)
            vf_store(scores + i,
                     vf_select((keys >= starts) & (keys < ends), vf_load(scores + i), vf_set(-__FLT_MAX__)));
    }
    const vf before = vf_load(space->largest + lane);
    vf even = before, odd = before;
    for (size_t i = 0; i < length; i += 2 * TILE_LANES) {
        even = vf_max(even, vf_load(scores + i));
        odd = vf_max(odd, vf_load(scores + i + TILE_LANES));
    }
    const vf largest = vf_nearest(vf_max_quads(vf_max(even, odd))), fade = vf_power_of_two(before - largest);
    const vi ones = words_across(rounded, vf_set(1), vf_set(1));
    vf total = vf_load(space->totals + lane) * fade;
    for (size_t i = 0; i < length; i += 2 * TILE_LANES) {
        const vf first = weight_of(rounded, vf_load(scores + i), largest);
        const vf second = weight_of(rounded, vf_load(scores + i + TILE_LANES), largest);
        const vi weights = words_across(rounded, first, second);
        vf_store(scores + i / word_values(rounded), (vf)weights);
        if (!rounded) vf_store(scores + i + TILE_LANES, second);
        total = rounded ? multiply_words(1, total, weights, ones) : total + (first + second);
    }
    vf_store(space->largest + lane, largest);
    vf_store(space->totals + lane, total);
    return fade;
}

/* Fades a strip of the sums of `count` queries, and adds `rows` rows of weighted values. */
INLINE void sum_tile(mz_format format, const int count, const float *weights, const uint8_t *values, size_t value_bytes,
                     size_t rows, const float *fades, float *out, size_t out_stride, const uint8_t *ahead,
                     size_t pace) {
    vf sums[SUM_QUERIES][SUM_VECTORS];
    UNROLLED (int q = 0; q < count; q++)
        UNROLLED (int v = 0; v < SUM_VECTORS; v++)
            sums[q][v] = vf_load(out + q * out_stride + v * LANES) * fades[q * QUAD];
    do {
        UNROLLED (int k = 0; k < QUAD; k++) {
            UNROLLED (int i = 0; i < (int)ceil_div(2 * SUM_STRIP, 64); i++) __builtin_prefetch(ahead + 64 * i, 0, 2);
            ahead += pace;
            vi inputs[SUM_VECTORS];
            UNROLLED (int v = 0; v < SUM_VECTORS; v++)
                inputs[v] = format == MZ_FLOAT16 ? (vi)load_floats(format, values, v * LANES)
                                                 : vi_load(values + v * sizeof(vi));
            values += value_bytes;
            UNROLLED (int q = 0; q < count; q++) {
                const vi weight = vi_broadcast(weights + q * QUAD + k);
                UNROLLED (int v = 0; v < SUM_VECTORS; v++)
                    sums[q][v] = multiply_words(format == MZ_BFLOAT16, sums[q][v], inputs[v], weight);
            }
        }
        weights += TILE_LANES;
    } while (rows -= QUAD);
    UNROLLED (int q = 0; q < count; q++)
        UNROLLED (int v = 0; v < SUM_VECTORS; v++) vf_store(out + q * out_stride + v * LANES, sums[q][v]);
}

/* Scores `count` queries from `first` on. */
INLINE void score_queries(mz_format format, attention_space *space, size_t first, size_t count, block_rows keys,
                          size_t depth) {
    const size_t words = space->words, vectors = ceil_div(count, VECTOR_QUERIES);
    const size_t tiles = ceil_div(vectors, SCORE_VECTORS), steps = depth / QUAD * (words / QUAD);
    const size_t pace = quotient(keys.ahead_bytes + tiles * steps - 1, tiles * steps);
    for (size_t tile = 0, v = 0, end; tile < tiles; tile++, v = end, keys.ahead += steps * pace) {
        end = share_start(vectors, tiles, tile + 1);
#define TILE(n)                                                                                                        \
    score_tile(format, n, space->queries + (first + v * VECTOR_QUERIES) * words, keys.data, keys.row_bytes, words,     \
               depth, space->scores + v * LANES, keys.ahead, pace)
        WITH_CONSTANT_COUNT(end - v, SCORE_VECTORS, TILE)
#undef TILE
    }
}

/* Adds `rows` weighted rows of words to the sums of the same queries. */
INLINE void sum_values(mz_format format, attention_space *space, size_t first, size_t count, block_rows values,
                       size_t rows) {
    const size_t stride = space->sum_stride, tiles = ceil_div(count, SUM_QUERIES);
    const size_t steps = stride / SUM_STRIP * tiles * rows, pace = quotient(values.ahead_bytes + steps - 1, steps);
    for (size_t c = 0; c < stride; c += SUM_STRIP, values.data += values.strip_bytes)
        for (size_t tile = 0, q = 0, end; tile < tiles; tile++, q = end, values.ahead += rows * pace) {
            end = share_start(count, tiles, tile + 1);
#define TILE(n)                                                                                                        \
    sum_tile(format, n, space->scores + q * QUAD, values.data, values.row_bytes, rows, space->fades + q * QUAD,        \
             space->sums + (first + q) * stride + c, stride, values.ahead, pace)
            WITH_CONSTANT_COUNT(end - q, SUM_QUERIES, TILE)
#undef TILE
        }
}

/* Functions of their own, since inlined they are a tenth slower with AVX2 on Zen 4. */
NOINLINE void score_block(mz_format format, attention_space *space, size_t first, size_t count, block_rows keys,
                          size_t depth) {
#ifdef HAS_TILES
    if (format == MZ_BFLOAT16) {
        prefetch(keys.ahead, keys.ahead_bytes);
        score_on_tiles(space->queries + first * space->words, count, space->words, keys.data, depth, space->scores);
    }
#else
    if (CAN_ROUND && format == MZ_BFLOAT16) score_queries(MZ_BFLOAT16, space, first, count, keys, depth);
#endif
    else if (format == MZ_FLOAT16)
        score_queries(MZ_FLOAT16, space, first, count, keys, depth);
    else score_queries(MZ_FLOAT32, space, first, count, keys, depth);
}

NOINLINE void sum_block(mz_format format, attention_space *space, size_t first, size_t count, block_rows values,
                        size_t rows) {
#ifdef HAS_TILES
    if (format == MZ_BFLOAT16) {
        prefetch(values.ahead, values.ahead_bytes);
        sum_on_tiles(space->scores, space->fades, count, values.data, values.strip_bytes, rows,
                     space->sums + first * space->sum_stride, space->sum_stride);
    }
#else
    if (CAN_ROUND && format == MZ_BFLOAT16) sum_values(MZ_BFLOAT16, space, first, count, values, rows);
#endif
    else if (format == MZ_FLOAT16)
        sum_values(MZ_FLOAT16, space, first, count, values, rows);
    else sum_values(MZ_FLOAT32, space, first, count, values, rows);
}

/* Every query by `depth` keys, of which the first is number `key`. */
INLINE void attend_block(mz_format format, attention_space *space, int32_t key, size_t depth, block_rows keys,
                         block_rows values) {
    const int rounded = format == MZ_BFLOAT16;
    const size_t tiles = ceil_div(space->count, QUERY_TILE);
    keys.ahead_bytes = quotient(keys.ahead_bytes, tiles), values.ahead_bytes = quotient(values.ahead_bytes, tiles);
    for (size_t first = 0; first < space->count; first += QUERY_TILE) {
        const size_t count = min_size(QUERY_TILE, space->count - first);
        const int32_t from = space->starts[first * QUAD] - key, to = space->ends[(first + count - 1) * QUAD] - key;
        if (to <= 0 || from >= (int32_t)depth) continue;
        const size_t skipped = from > 0 ? from / key_padding(rounded) * key_padding(rounded) : 0;
        const size_t seen = round_up(min_size(to, depth), key_padding(rounded)) - skipped;
        score_block(format, space, first, count, skip_rows(keys, skipped), seen);
        for (size_t lane = 0; lane < count * QUAD; lane += LANES)
            vf_store(space->fades + lane, softmax_step(rounded, space, first * QUAD + lane, space->scores + lane,
                                                       key + (int32_t)skipped, seen));
        sum_block(format, space, first, count, skip_rows(values, skipped / word_values(rounded)),
                  seen / word_values(rounded));
        keys.ahead += keys.ahead_bytes, values.ahead += values.ahead_bytes;
    }
}
