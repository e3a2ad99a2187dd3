/* Reading weights. `format` is a constant wherever these are inlined, so the branches fold away. */
#pragma once
#include "common.h"

#define WITH_PLAIN_FORMAT(format, CALL)                                                                                \
    if ((format) == MZ_FLOAT32) CALL(MZ_FLOAT32);                                                                      \
    else if ((format) == MZ_BFLOAT16) CALL(MZ_BFLOAT16);                                                               \
    else if ((format) == MZ_FLOAT16) CALL(MZ_FLOAT16);                                                                 \
    else CALL(MZ_FP8)

INLINE int is_packed(mz_format format) { return format >= MZ_INT8; }

INLINE const uint8_t *part_at(const uint8_t *part, size_t offset) { return part ? part + offset : NULL; }

/* Field by field: a copy that is then patched stalls the wide loads that follow, for a twentieth of a decode step. */
INLINE mz_matrix stack_item(const mz_matrix *stack, size_t index) {
    return (mz_matrix){
        .format = stack->format,
        .scale_format = stack->scale_format,
        .rows = stack->rows,
        .cols = stack->cols,
        .data = stack->data + index * stack->data_step,
        .scales = part_at(stack->scales, index * stack->scale_step),
        .zeros = part_at(stack->zeros, index * stack->zero_step),
        .mins = part_at(stack->mins, index * stack->scale_step),
        .subscales = part_at(stack->subscales, index * stack->subscale_step),
        .codebook = stack->codebook,
        .bias = stack->bias ? stack->bias + index * stack->rows : NULL,
        .row_bytes = stack->row_bytes,
        .scale_rows = stack->scale_rows,
        .scale_cols = stack->scale_cols,
        .row_scales = stack->row_scales,
        .row_subscales = stack->row_subscales,
    };
}

/* A strip of a stack. It is only prefetched, so a wrong guess costs nothing but time. */
typedef struct {
    const mz_matrix *stack;
    uint32_t index, row;
} strip_place;

/* ---- Plain formats: rows of floats ---- */

INLINE size_t float_bytes(mz_format format) { return format == MZ_FLOAT32 ? 4 : format == MZ_FP8 ? 1 : 2; }

/* `count` values from the index-th of a block, and zeros after them. */
INLINE vf load_block(const uint8_t *block, size_t index, size_t count) {
    uint16_t scale;
    __builtin_memcpy(&scale, block, 2);
    const vi padded = count < LANES ? vi_load_bytes(block + 2 + index, count) : vi_set(0);
    const vi codes = vi_load_i8(count < LANES ? (const uint8_t *)&padded : block + 2 + index);
    return vi_to_float(codes) * (vf)vi_set((int32_t)((uint32_t)scale << 16));
}

/* FP8 comes out divided by 256, and unscaled: see block_scale. */
INLINE vf load_floats(mz_format format, const uint8_t *row, size_t col) {
    if (format == MZ_BLOCKS) return load_block(row + col / MZ_GROUP * MZ_BLOCK_BYTES, col % MZ_GROUP, LANES);
    const uint8_t *p = row + col * float_bytes(format);
    if (format == MZ_FP8) return vf_load_fp8(p);
    return format == MZ_FLOAT32 ? vf_load(p) : format == MZ_FLOAT16 ? vf_load_f16(p) : (vf)((vu)vi_load_u16(p) << 16);
}

/* Columns at or past `cols` are not touched, and read as zero. */
INLINE vf load_floats_upto(mz_format format, const uint8_t *row, size_t col, size_t cols) {
    if (col + LANES <= cols) return load_floats(format, row, col);
    if (col >= cols) return vf_set(0);
    if (format == MZ_BLOCKS) return load_block(row + col / MZ_GROUP * MZ_BLOCK_BYTES, col % MZ_GROUP, cols - col);
    const vi padded = vi_load_bytes(row + col * float_bytes(format), (cols - col) * float_bytes(format));
    return load_floats(format, (const uint8_t *)&padded, 0);
}

/* A strip that overhangs the matrix repeats the last row; nobody reads those results. */
INLINE const uint8_t *float_row(const mz_matrix *w, size_t row) {
    return w->data + min_size(row, w->rows - 1) * w->row_bytes;
}

/* The FP8 scales of a row: one for every scale_cols columns. */
INLINE const float *block_scales(const mz_matrix *w, size_t row) {
    return (const float *)w->scales + (uint32_t)min_size(row, w->rows - 1) / (uint32_t)w->scale_rows * w->row_scales;
}

INLINE float block_scale(const float *scales, size_t block) { return 256 * scales[block]; }
INLINE size_t scale_index(const mz_matrix *w, size_t col) { return (uint32_t)col / (uint32_t)w->scale_cols; }

/* ---- Packed formats: weight = (unsigned code - zero) * scale, or code * scale - minimum ---- */

enum { QUADS = MZ_GROUP / 4 }; /* a lane holds a quad: 4 consecutive inputs of one row */

enum { PANEL_VECTORS = MZ_PANEL / LANES, LINE_BYTES = 4 * MZ_PANEL, MIDDLE_CODE = 128 };

/* Twice each FP4 value is an integer, and this much more is unsigned, as is a narrow table's level. Sums of 16 bits
 * need it small. */
#ifdef HAS_BYTE_DOT
enum { FP4_ZERO = MIDDLE_CODE, TABLE_ZERO = MIDDLE_CODE, NL4_ZERO = MIDDLE_CODE };
#else
enum { FP4_ZERO = 12, TABLE_ZERO = 16, NL4_ZERO = 32 };
#endif

INLINE int is_widened(mz_format format) { return format >= MZ_FIRST_WIDENED; }
INLINE int code_bits(mz_format format) { return is_widened(format) ? 8 : MZ_LAYOUTS[format].lines; }
INLINE size_t group_bytes(mz_format format) { return MZ_LAYOUTS[format].lines * LINE_BYTES; }
INLINE int span_count(mz_format format) { return MZ_LAYOUTS[format].span == MZ_GROUP ? 1 : 2; }

/* Our quantiser gives these a zero for each group. In its own steps it is below MIDDLE_CODE, like the codes. */
INLINE int is_narrow(mz_format format) { return format >= MZ_INT6 && format <= MZ_INT3; }
INLINE int zero_steps(mz_format format) { return is_narrow(format) ? MIDDLE_CODE >> code_bits(format) : 1; }

INLINE size_t scale_bytes(const mz_matrix *w) { return w->format == MZ_MXFP4 ? 1 : float_bytes(w->scale_format); }

/* The length of a product's sums. */
INLINE size_t input_count(const mz_matrix *w, int transposed) { return transposed ? w->rows : w->cols; }

/* Of one column of a strip, for pacing prefetches. */
INLINE size_t column_bytes(const mz_matrix *w) { return quotient(MZ_STRIP * w->row_bytes, w->cols); }

/* One group of LANES rows: its codes, the index of its scale, zero and minimum, and that of its first subscale. */
typedef struct {
    const uint8_t *codes;
    size_t scale, subscale;
} group_place;

INLINE group_place first_group(const mz_matrix *w, size_t row) {
    const size_t lane = row % MZ_PANEL, top = row - lane;
    return (group_place){w->data + top * w->row_bytes + lane * 4, top * w->row_scales + lane,
                         top * w->row_subscales + lane};
}

INLINE group_place find_group(mz_format format, const mz_matrix *w, size_t row, size_t col) {
    const group_place first = first_group(w, row);
    const size_t group = col / MZ_GROUP, block = w->scale_cols == MZ_GROUP ? group : scale_index(w, col);
    return (group_place){first.codes + group * group_bytes(format), first.scale + block * MZ_PANEL,
                         first.subscale + group * MZ_LAYOUTS[format].subscale_bytes * MZ_PANEL};
}

/* A code's bits lie in planes that are 4, 2 or 1 bits wide, the lowest and widest first. A plane takes as many lines,
   and each of its bytes serves one place in several quads. */
INLINE int plane_start(mz_format format, int width) { return code_bits(format) & -2 * width; }
INLINE uint32_t plane_mask(int width) { return 0x01010101u * ((1u << width) - 1); }

INLINE vi load_codes(mz_format format, const uint8_t *group, int quad) {
    enum { Z = FP4_ZERO, M = MIDDLE_CODE, T = TABLE_ZERO, W = NL4_ZERO };
    static const uint8_t FP4_CODES[16] = {Z, Z + 1, Z + 2, Z + 3, Z + 4, Z + 6, Z + 8, Z + 12,
                                          Z, Z - 1, Z - 2, Z - 3, Z - 4, Z - 6, Z - 8, Z - 12};
    static const uint8_t NONLINEAR_CODES[16] = {M - 127, M - 104, M - 83, M - 65, M - 49, M - 35, M - 22, M - 10,
                                                M + 1,   M + 13,  M + 25, M + 38, M + 53, M + 69, M + 89, M + 113};
    static const uint8_t TABLES[3][16] = {
        /* as in moezoo/formats/tables.py */
        {T - 16, T - 6, T + 2, T + 11},
        {T - 15, T - 9, T - 5, T - 2, T + 1, T + 4, T + 8, T + 13},
        {W - 32, W - 25, W - 20, W - 16, W - 12, W - 9, W - 6, W - 3, W, W + 3, W + 6, W + 9, W + 12, W + 16, W + 21,
         W + 27},
    };
    if (code_bits(format) == 8) return vi_load(group + quad * LINE_BYTES);
    vu codes = {0};
    UNROLLED (int step = 0; step < 3; step++) {
        const int width = 4 >> step, start = plane_start(format, width), place = quad * width % 8;
        if (!(code_bits(format) & width)) continue;
        const vu line = (vu)vi_load(group + (start + quad * width / 8) * LINE_BYTES);
        codes |= (place > start ? line >> (place - start) : line << (start - place)) & plane_mask(width) << start;
    }
    const mz_levels levels = MZ_LAYOUTS[format].levels;
    if (levels == MZ_NARROW_TABLE) return vi_lookup(TABLES[code_bits(format) - 2], (vi)codes);
    return levels == MZ_CODES ? (vi)codes : vi_lookup(levels == MZ_FP4 ? FP4_CODES : NONLINEAR_CODES, (vi)codes);
}

/* Only the integer and affine formats have a choice of type. */
INLINE vf load_scales(mz_format format, const mz_matrix *w, const uint8_t *scales, size_t index) {
    if (format == MZ_MXFP4) return (vf)(vi_load_u8(scales + index) << 23) * 0.5f; /* the byte is an exponent */
    if (format == MZ_NVFP4) return load_floats(MZ_FLOAT32, scales, index) * 0.5f;
    if (format > MZ_NVFP4) return load_floats(MZ_FLOAT16, scales, index);
    if (__builtin_expect(w->scale_format == MZ_BFLOAT16, 1)) return load_floats(MZ_BFLOAT16, scales, index);
    return w->scale_format == MZ_FLOAT16 ? load_floats(MZ_FLOAT16, scales, index)
                                         : load_floats(MZ_FLOAT32, scales, index);
}

/* Of a format whose levels come from a table. */
INLINE int table_zero(mz_format format) {
    const mz_levels levels = MZ_LAYOUTS[format].levels;
    if (format == MZ_NL4) return NL4_ZERO;
    return levels == MZ_FP4 ? (int)FP4_ZERO : levels == MZ_NARROW_TABLE ? (int)TABLE_ZERO : (int)MIDDLE_CODE;
}

INLINE vf load_zeros(mz_format format, const mz_matrix *w, size_t index) {
    if (MZ_LAYOUTS[format].levels != MZ_CODES) return vf_set(table_zero(format));
    if (format > MZ_INT3 || !w->zeros) return vf_set(1 << (code_bits(format) - 1));
    const vf zeros = vi_to_float(vi_load_u8(w->zeros + index));
    return format == MZ_INT8 ? zeros : zeros * (1.f / zero_steps(format));
}

typedef struct {
    vf scale, offset; /* the offset is the zero or the minimum */
} factors;

typedef struct {
    vi quads[QUADS];
    factors spans[2];
} decoded_group;

INLINE factors load_factors(mz_format format, const mz_matrix *w, group_place at, int span) {
    const mz_layout layout = MZ_LAYOUTS[format];
    if (is_widened(format)) {
        const uint8_t *lines = at.codes + (QUADS + 2 * span) * LINE_BYTES;
        return (factors){vf_load(lines), vf_load(lines + LINE_BYTES)};
    }
    factors f = {load_scales(format, w, w->scales, at.scale),
                 layout.has_mins ? load_scales(format, w, w->mins, at.scale) : load_zeros(format, w, at.scale)};
    if (layout.subscales == MZ_NOTHING) return f;
    const uint8_t *bytes = w->subscales + at.subscale + span * MZ_PANEL;
    if (layout.subscales == MZ_SIGNED) f.scale *= vi_to_float(vi_load_i8(bytes));
    if (layout.subscales == MZ_E4M3) f.scale *= 256 * vf_load_fp8(bytes);
    if (layout.subscales == MZ_BYTE_PAIR)
        f.scale *= vi_to_float(vi_load_u8(bytes)), f.offset *= vi_to_float(vi_load_u8(bytes + MZ_PANEL));
    if (layout.subscales == MZ_NIBBLE_PAIR)
        f.scale *= vi_to_float(vi_load_u8(bytes) & 15), f.offset *= vi_to_float(vi_load_u8(bytes) >> 4);
    return f;
}

INLINE strip_place find_strip(const mz_matrix *stack, size_t index, size_t row) {
    return (strip_place){stack, (uint32_t)index, (uint32_t)row};
}

INLINE const uint8_t *strip_data(strip_place strip) {
    return strip.stack->data + strip.index * strip.stack->data_step + strip.row * strip.stack->row_bytes;
}

INLINE void prefetch(const uint8_t *start, size_t bytes) {
    for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch(start + i, 0, 2);
}

/* The scales and other factors of so many rows of a packed matrix, from a strip's first on. */
INLINE void prefetch_row_factors(strip_place strip, size_t rows) {
    const mz_matrix *w = strip.stack;
    const size_t first = strip.row * w->row_scales, count = rows * w->row_scales, size = scale_bytes(w);
    if (!is_packed(w->format)) return;
    prefetch(w->scales + strip.index * w->scale_step + first * size, count * size);
    if (w->mins) prefetch(w->mins + strip.index * w->scale_step + first * size, count * size);
    if (w->zeros) prefetch(w->zeros + strip.index * w->zero_step + first, count);
    if (w->subscales)
        prefetch(w->subscales + strip.index * w->subscale_step + strip.row * w->row_subscales, rows * w->row_subscales);
}

/* Bytes. On Zen 4, 2,048 is up to a quarter slower for a busy loop. On Zen 3, 4,096 is a tenth slower than 1,536. */
enum { STREAM_LEAD = LANES == 16 ? 4096 : 1536 };

/* dispatch.c sets it, since Zen 4 and Zen 5 run the same code. Weak, so that an ISA's object also links alone. */
__attribute__((weak)) int mz_is_zen5;

/* For a loop that reads `bytes` of one long stream at each turn. A Zen 4 core's own prefetcher brings 26 GB/s of
   one stream, and instructions for every line, or several streams, only 20. But it falls behind a loop that is `busy`
   with arithmetic. So only that loop asks for every line, and a light one for every other.
   Others do better when every line is asked for, and into L1: Skylake, which lacks VNNI, decodes 3 to 6% faster,
   and Zen 5 a tenth faster in int8 and a third in bfloat16. */
INLINE void prefetch_stream(const uint8_t *now, const size_t bytes, const int busy) {
#if defined(HAS_BYTE_DOT) && LANES == 16
    if (!mz_is_zen5) {
        UNROLLED (size_t i = 0; i < bytes; i += busy ? 64 : 128) prefetch(now + STREAM_LEAD + i, 1);
        return;
    }
#endif
    (void)busy;
    UNROLLED (size_t i = 0; i < bytes; i += 64) __builtin_prefetch(now + STREAM_LEAD + i, 0, 3);
}
