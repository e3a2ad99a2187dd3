/* A strip of a packed format times tokens rounded to 8 bits. Each lane is one output row. */
#pragma once
#include "codebooks.h"

typedef struct {
    int8_t codes[MZ_GROUP];
    float scale;
    float minus_sum; /* of the codes: times a row's zero, it makes the unsigned weights signed */
    int32_t start;   /* the same times MIDDLE_CODE: where that is the zero, sums start here and need no correction */
    float minus_first_half;
} rounded_group;

/* Without VNNI, x86 adds two neighbouring byte products in 16 bits, and saturates. So the scale bounds the sum of
   each neighbouring pair as well as each value: a pair's codes add up to 128 at most, and 128 * 255 fits.
   That costs about a third of a bit, and saves a sign correction for every product. */
INLINE void round_group(const float *x, rounded_group *out) {
    vi largest = vi_set(0); /* compared as bits, so that a NaN wins and reaches the result */
    UNROLLED (int i = 0; i < MZ_GROUP; i += LANES) {
        const vf values = vf_load(x + i), pair_sums = values + (vf)vi_swap_lanes((vi)values, 1);
        largest = vi_max(largest, vi_max((vi)values & 0x7fffffff, (vi)pair_sums & 0x7fffffff));
    }
    const vf bound = vf_max(vf_set(1e-30f), (vf)vi_spread_max(largest)), inverse = 127.f / bound;
    vf halves[2] = {0};
    UNROLLED (int i = 0; i < MZ_GROUP; i += LANES) {
        const vf rounded = vf_fma(vf_load(x + i), inverse, vf_set(ROUNDER));
        const vi codes = (vi)((vu)rounded << 24) >> 24;
        vi_store_i8(out->codes + i, codes);
        halves[2 * i / MZ_GROUP] += vi_to_float(codes);
    }
    out->scale = bound[0] * (1.f / 127);
    float sums[4];
    vf_sum4(sums, (vf[4]){halves[0], halves[1], halves[0], halves[1]});
    out->minus_first_half = -sums[0];
    out->minus_sum = -sums[0] - sums[1];
    out->start = MIDDLE_CODE * (int32_t)out->minus_sum;
}

/* Integer addition is associative, so GCC would put off the additions and spill every product. */
#ifdef __x86_64__
#define IN_REGISTER(v) "+v"(v)
#define KEEP_IN_REGISTER(v) __asm__("" : IN_REGISTER(v))
#elif defined(__aarch64__)
#define IN_REGISTER(v) "+w"(v)
#define KEEP_IN_REGISTER(v) __asm__("" : IN_REGISTER(v))
#else
#define IN_REGISTER(v) "+m"(v)
#define KEEP_IN_REGISTER(v) (void)0
#endif

/* Whether the codes are below 64. */
INLINE int has_small_codes(mz_format format) {
    if (is_widened(format)) return format < MZ_CENTRED_32;
    return MZ_LAYOUTS[format].levels == MZ_CODES ? code_bits(format) < 8 : table_zero(format) < MIDDLE_CODE;
}

/* Eight pairs of 5-bit products fit in 16 bits (8 * 128 * 31), and so do four of 6 bits. They widen only once. */
#ifdef HAS_BYTE_DOT
INLINE int sums_in_16_bits(mz_format format) { return (void)format, 0; }
#else
INLINE int sums_in_16_bits(mz_format format) { return has_small_codes(format); }
INLINE vi vi_byte_dot(vi sum, vi u, vi s) { return sum + vi_widen(vi_pairs(u, s)); }
#endif

/* Where products are signed, a large code has its top bit flipped, which takes MIDDLE_CODE from it. */
#ifdef BYTE_DOT_IS_SIGNED
INLINE int is_flipped(mz_format format) { return !has_small_codes(format); }
#else
INLINE int is_flipped(mz_format format) { return (void)format, 0; }
#endif

INLINE int32_t flipped_bits(mz_format format) { return is_flipped(format) ? (int32_t)0x80808080 : 0; }

/* The quads in one integer sum. */
INLINE int sum_quads(mz_format format) {
    const int has_six_bits = format == MZ_INT6 || format == MZ_NL4;
    return span_count(format) == 2 || (has_six_bits && sums_in_16_bits(format)) ? QUADS / 2 : QUADS;
}

INLINE vi add_quad(mz_format format, int quad, vi sum, vi weights, const int8_t *codes) {
#ifdef HAS_LANE_DOT
    return (void)format, vi_lane_dot(sum, weights, vi_load(codes + quad / 4 * 16), quad % 4);
#else
    const vi inputs = vi_broadcast(codes + 4 * quad);
#ifdef HAS_BYTE_DOT
    return (void)format, vi_byte_dot(sum, weights, inputs);
#else
    if (!sums_in_16_bits(format)) return vi_byte_dot(sum, weights, inputs);
    const vi16 pairs = (vi16)sum + vi_pairs(weights, inputs);
    return (quad + 1) % sum_quads(format) ? (vi)pairs : vi_widen(pairs);
#endif
#endif
}

enum { MOST_VECTORS = PANEL_VECTORS > 2 ? PANEL_VECTORS : 2 }; /* of a tile's rows */

/* Adds a span's products, from quad `start` on, to the sums of `count` tokens. */
INLINE void add_quads(mz_format format, const int count, const int vectors, const group_place *places,
                      const rounded_group *const *x, size_t group, int start, vi sums[][MOST_VECTORS]) {
    UNROLLED (int quad = start; quad < start + sum_quads(format); quad++) {
        vi weights[MOST_VECTORS];
        UNROLLED (int v = 0; v < vectors; v++) {
            weights[v] = load_codes(format, places[v].codes, quad) ^ flipped_bits(format);
            KEEP_IN_REGISTER(weights[v]);
        }
        UNROLLED (int t = 0; t < count; t++)
            UNROLLED (int v = 0; v < vectors; v++) {
                vi sum = add_quad(format, quad, sums[t][v], weights[v], x[t][group].codes);
                KEEP_IN_REGISTER(sum);
                sums[t][v] = sum;
            }
    }
}

#ifdef HAS_BYTE_MATMUL
/* The same, two quads and two tokens at a time. An odd token is paired with itself. */
INLINE void add_quad_pairs(mz_format format, const int count, const int vectors, const group_place *places,
                           const rounded_group *const *x, size_t group, int start, vi sums[][MOST_VECTORS]) {
    vi blocks[INT_TOKENS / 2][MOST_VECTORS][2]; /* each is [2 rows][2 tokens] */
    UNROLLED (int t = 0; t < count; t += 2)
        UNROLLED (int v = 0; v < vectors; v++)
            blocks[t / 2][v][0] = blocks[t / 2][v][1] = vzip1q_s32(sums[t][v], sums[t + (t + 1 < count)][v]);
    UNROLLED (int quad = start; quad < start + sum_quads(format); quad += 2) {
        vi weights[MOST_VECTORS][2];
        UNROLLED (int v = 0; v < vectors; v++) {
            const vi first = load_codes(format, places[v].codes, quad);
            const vi second = load_codes(format, places[v].codes, quad + 1);
            weights[v][0] = vzip1q_s32(first, second), weights[v][1] = vzip2q_s32(first, second);
        }
        UNROLLED (int t = 0; t < count; t += 2) {
            const int8_t *first = x[t][group].codes, *second = x[t + (t + 1 < count)][group].codes;
            const vi inputs = vi_halves(vi_load(first + quad / 4 * 16), vi_load(second + quad / 4 * 16), quad / 2 % 2);
            UNROLLED (int v = 0; v < vectors; v++)
                UNROLLED (int half = 0; half < 2; half++)
                    blocks[t / 2][v][half] = vi_byte_matmul(blocks[t / 2][v][half], weights[v][half], inputs);
        }
    }
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int v = 0; v < vectors; v++) {
            const vi *both = blocks[t / 2][v];
            sums[t][v] = t % 2 ? vuzp2q_s32(both[0], both[1]) : vuzp1q_s32(both[0], both[1]);
        }
}
#endif

/* Adds the integer sum that starts at `quad` to the total. */
INLINE vf add_sum(mz_format format, const int centred, int quad, vi integers, factors f, const rounded_group *x,
                  vf total) {
    const vf minus_sum = sum_quads(format) == QUADS ? vf_set(x->minus_sum)
                         : quad == 0                ? vf_set(x->minus_first_half)
                                                    : vf_set(x->minus_sum) - vf_set(x->minus_first_half);
    const vf sum = vi_to_float(integers);
    if (is_flipped(format))
        f.offset -= MZ_LAYOUTS[format].has_mins ? f.scale * (float)MIDDLE_CODE : vf_set(MIDDLE_CODE);
    if (MZ_LAYOUTS[format].has_mins) return vf_fma(vf_fma(f.offset, minus_sum, sum * f.scale), vf_set(x->scale), total);
    return vf_fma(centred ? sum : vf_fma(f.offset, minus_sum, sum), f.scale * x->scale, total);
}

enum {
    STREAM_TOKENS = INT_TOKENS < 4 ? INT_TOKENS : 4, /* up to here a product is bound by memory */
    SCALE_LEAD = 512, /* scales, zeros and subscales, which is at least STREAM_LEAD of codes */
};

/* For prefetch_stream, as measured on Zen 4 with 1,024 to 4,096 columns. */
INLINE int is_busy(mz_format format, int count) { return format == MZ_MXFP4 ? count > 1 : code_bits(format) < 8; }

/* Whether every zero is MIDDLE_CODE. That leaves 10 multiplications a group for each vector of sums, not 11. */
INLINE int is_centred(mz_format format, const mz_matrix *w) {
    if (format == MZ_INT8) return !w->zeros;
    return MZ_LAYOUTS[format].levels != MZ_CODES && table_zero(format) == MIDDLE_CODE && span_count(format) == 1;
}

/* Zen 5 decodes 2 to 3% faster with them in L1. */
INLINE void prefetch_factor(const uint8_t *line) {
#if defined(HAS_BYTE_DOT) && LANES == 16
    if (mz_is_zen5) __builtin_prefetch(line, 0, 3);
    else
#endif
        prefetch(line, 1);
}

INLINE void prefetch_factors(mz_format format, const mz_matrix *w, group_place at) {
    const int has_subscales = MZ_LAYOUTS[format].subscale_bytes;
    const size_t ahead = (at.scale + (has_subscales ? SCALE_LEAD / 4 : SCALE_LEAD)) * scale_bytes(w);
    prefetch_factor(w->scales + ahead);
    if (MZ_LAYOUTS[format].has_mins) prefetch_factor(w->mins + ahead);
    if (has_subscales) prefetch_factor(w->subscales + at.subscale + 2 * SCALE_LEAD);
    if (format < MZ_MXFP4 && w->zeros) prefetch_factor(w->zeros + at.scale + SCALE_LEAD);
}

/* From this group of a panel to the next. Its scale serves the groups before `scale_end`. */
INLINE void step_group(mz_format format, const mz_matrix *w, size_t group, group_place *at, size_t *scale_end) {
    at->codes += group_bytes(format), at->subscale += MZ_LAYOUTS[format].subscale_bytes * MZ_PANEL;
    if (w->scale_cols == MZ_GROUP || group + 1 == *scale_end)
        at->scale += MZ_PANEL, *scale_end += w->scale_cols / MZ_GROUP;
}

/* out[t][r] = tokens[t] . w[row + r], for t < count and r < MZ_STRIP. */
typedef struct {
    const void *const *tokens;
    size_t count;
    float *out;
    const uint8_t *next;     /* the strip to prefetch */
    size_t next_group_bytes; /* of its format */
    size_t first_group;      /* of the tokens. A widened strip may go on from earlier columns, and add to `out` */
} strip_product;

/* `vectors` * LANES rows by `count` tokens. With each group, `ahead_bytes` more from `ahead` are prefetched.
   A `streaming` tile is one panel, and instead prefetches just ahead of itself. */
INLINE void int_tile(mz_format format, const int centred, const int count, const int streaming, const mz_matrix *w,
                     size_t row, const void *const *tokens, size_t first, float *out, const uint8_t *ahead,
                     size_t ahead_bytes) {
    const int vectors = streaming ? PANEL_VECTORS : 2;
    const size_t groups = ceil_div(w->cols, MZ_GROUP);
    group_place at = first_group(w, row);
    size_t scale_end = w->scale_cols / MZ_GROUP;
    const rounded_group *x[INT_TOKENS];
    vf totals[INT_TOKENS][MOST_VECTORS];
    UNROLLED (int t = 0; t < count; t++) {
        x[t] = (const rounded_group *)tokens[t] + first;
        UNROLLED (int v = 0; v < vectors; v++)
            totals[t][v] = first ? vf_load(out + t * MZ_STRIP + v * LANES) : vf_set(0);
    }
    for (size_t group = 0; group < groups; group++, ahead += ahead_bytes) {
        if (streaming) {
            prefetch_stream(at.codes, group_bytes(format), is_busy(format, count));
            prefetch_factors(format, w, at);
        } else {
            prefetch(ahead, ahead_bytes);
        }
        group_place places[MOST_VECTORS];
        UNROLLED (int v = 0; v < vectors; v++) {
            const size_t lane = v * LANES % MZ_PANEL, top = v * LANES - lane;
            places[v] = (group_place){at.codes + top * w->row_bytes + lane * 4, at.scale + top * w->row_scales + lane,
                                      at.subscale + top * w->row_subscales + lane};
        }
        UNROLLED (int start = 0; start < QUADS; start += sum_quads(format)) {
            vi sums[INT_TOKENS][MOST_VECTORS];
            UNROLLED (int t = 0; t < count; t++)
                UNROLLED (int v = 0; v < vectors; v++)
                    sums[t][v] = vi_set(centred && !is_flipped(format) ? x[t][group].start : 0);
#ifdef HAS_BYTE_MATMUL
            if (count > 2) add_quad_pairs(format, count, vectors, places, x, group, start, sums);
            else
#endif
                add_quads(format, count, vectors, places, x, group, start, sums);
            UNROLLED (int v = 0; v < vectors; v++) {
                const factors f = load_factors(format, w, places[v], start * span_count(format) / QUADS);
                UNROLLED (int t = 0; t < count; t++)
                    totals[t][v] = add_sum(format, centred, start, sums[t][v], f, &x[t][group], totals[t][v]);
            }
        }
        step_group(format, w, group, &at, &scale_end);
    }
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int v = 0; v < vectors; v++) vf_store(out + t * MZ_STRIP + v * LANES, totals[t][v]);
}

/* A streaming tile of a codebook format. Looking a group up takes most of the time, so one loop serves any count. */
INLINE void codebook_tile(mz_format format, const int centred, const mz_matrix *w, size_t row, strip_product job) {
    const size_t groups = ceil_div(w->cols, MZ_GROUP);
    group_place at = first_group(w, row);
    size_t scale_end = w->scale_cols / MZ_GROUP;
    for (size_t t = 0; t < job.count; t++)
        UNROLLED (int r = 0; r < MZ_PANEL; r += LANES) vf_store(job.out + t * MZ_STRIP + r, vf_set(0));
    for (size_t group = 0; group < groups; group++) {
        prefetch_stream(at.codes, group_bytes(format), 1);
        prefetch_factors(format, w, at);
        for (size_t lane = 0; lane < MZ_PANEL; lane += LANES) {
            decoded_group weights;
            look_up_group(format, w, (group_place){at.codes + lane * 4, at.scale + lane, at.subscale + lane}, &weights);
            UNROLLED (int quad = 0; quad < QUADS; quad++) weights.quads[quad] ^= flipped_bits(format);
            for (size_t t = 0; t < job.count; t++) {
                const rounded_group *x = (const rounded_group *)job.tokens[t] + group;
                vf total = vf_load(job.out + t * MZ_STRIP + lane);
                UNROLLED (int start = 0; start < QUADS; start += sum_quads(format)) {
                    vi sum = vi_set(centred && !is_flipped(format) ? x->start : 0);
                    UNROLLED (int quad = start; quad < start + sum_quads(format); quad++)
                        sum = add_quad(format, quad, sum, weights.quads[quad], x->codes);
                    total = add_sum(format, centred, start, sum, weights.spans[start * span_count(format) / QUADS], x,
                                    total);
                }
                vf_store(job.out + t * MZ_STRIP + lane, total);
            }
        }
        step_group(format, w, group, &at, &scale_end);
    }
}

INLINE void int_strip(mz_format format, const int centred, const mz_matrix *w, size_t row, strip_product job) {
    if (MZ_LAYOUTS[format].levels == MZ_CODEBOOK) {
        for (size_t r = 0; r < MZ_STRIP; r += MZ_PANEL, job.out += MZ_PANEL)
            codebook_tile(format, centred, w, row + r, job);
        return;
    }
    if (job.count <= STREAM_TOKENS && !is_widened(format)) {
        for (size_t r = 0; r < MZ_STRIP; r += MZ_PANEL) {
#define TILE(n) int_tile(format, centred, n, 1, w, row + r, job.tokens, 0, job.out + r, NULL, 0)
            WITH_CONSTANT_COUNT(job.count, STREAM_TOKENS, TILE)
#undef TILE
        }
        return;
    }
    const size_t tiles = ceil_div(job.count, INT_TOKENS), groups = ceil_div(w->cols, MZ_GROUP);
    const size_t first_group = is_widened(format) ? job.first_group : 0;
    /* Tokens in a tile; no others are compiled. Only gradients bring a widened strip few tokens. */
    const int fewest = format == MZ_CENTRED_32 ? 1 : (INT_TOKENS + 1) / 2;
    /* The tiles share the prefetching of the next strip, so that memory is busy for the whole of this one. */
    const size_t share = round_up(ceil_div(job.next_group_bytes * 2 * LANES / MZ_PANEL, tiles), 64);
    const uint8_t *next = job.next, *const next_end = next + MZ_STRIP / MZ_PANEL * groups * job.next_group_bytes;
    for (size_t r = 0; r < MZ_STRIP; r += 2 * LANES)
        for (size_t tile = 0, first = 0, end; tile < tiles; tile++, first = end) {
            end = share_start(job.count, tiles, tile + 1);
            const size_t ahead_bytes = next < next_end ? share : 0;
            float *out = job.out + first * MZ_STRIP + r;
#define TILE(n)                                                                                                        \
    if (n >= fewest)                                                                                                   \
    int_tile(format, centred, n, 0, w, row + r, job.tokens + first, first_group, out, next, ahead_bytes)
            WITH_CONSTANT_COUNT(end - first, INT_TOKENS, TILE)
#undef TILE
            next += ahead_bytes * groups;
        }
}

/* The layouts that our quantisers, MXFP4 and Q8_0 have get their own code, in which the choices are constants. */
INLINE void int_layouts(mz_format format, mz_matrix w, size_t row, strip_product job) {
    const int is_usual = format <= MZ_MXFP4 && w.scale_cols == MZ_GROUP && (w.zeros != NULL) == is_narrow(format);
    w.format = format;
    if (is_usual && (format == MZ_MXFP4 || w.scale_format == MZ_BFLOAT16)) {
        w.scale_cols = MZ_GROUP, w.scale_format = MZ_BFLOAT16;
        if (!is_narrow(format)) w.zeros = NULL;
        int_strip(format, is_centred(format, &w), &w, row, job);
    } else if (is_usual && format == MZ_INT8 && w.scale_format == MZ_FLOAT16) {
        w.scale_cols = MZ_GROUP, w.scale_format = MZ_FLOAT16, w.zeros = NULL;
        int_strip(format, 1, &w, row, job);
    } else {
        int_strip(format, format > MZ_MXFP4 && is_centred(format, &w), &w, row, job);
    }
}

/* A function for each format: the compiler takes far longer over one that holds them all. */
#define STORED_STRIP(known, ...)                                                                                       \
    NOINLINE void strip_##known(const mz_matrix *w, size_t row, const strip_product *job) {                            \
        int_layouts(known, *w, row, *job);                                                                             \
    }
MZ_PACKED_FORMATS(STORED_STRIP)

INLINE void multiply_int(const mz_matrix *w, size_t row, const strip_product *job) {
#define CALL(known, ...)                                                                                               \
    if (w->format == known) strip_##known(w, row, job);
    MZ_PACKED_FORMATS(CALL)
#undef CALL
}
