/* Reading weights. `format` is a constant wherever these are inlined, so the branches fold away. */
#pragma once
#include "common.h"

#define WITH_PLAIN_FORMAT(format, CALL)                                                                                \
    if ((format) == MZ_FLOAT32) CALL(MZ_FLOAT32);                                                                      \
    else if ((format) == MZ_BFLOAT16) CALL(MZ_BFLOAT16);                                                               \
    else if ((format) == MZ_FLOAT16) CALL(MZ_FLOAT16);                                                                 \
    else CALL(MZ_FP8)

#define WITH_PACKED_FORMAT(format, CALL)                                                                               \
    if ((format) == MZ_INT8) CALL(MZ_INT8);                                                                            \
    else if ((format) == MZ_INT5) CALL(MZ_INT5);                                                                       \
    else if ((format) == MZ_INT4) CALL(MZ_INT4);                                                                       \
    else CALL(MZ_MXFP4)

INLINE int is_packed(mz_format format) { return format >= MZ_INT8; }

INLINE mz_matrix stack_item(const mz_matrix *stack, size_t index) {
    mz_matrix item = *stack;
    item.data += index * stack->data_step;
    if (item.scales) item.scales += index * stack->scale_step;
    if (item.zeros) item.zeros += index * stack->zero_step;
    if (item.bias) item.bias += index * stack->rows;
    return item;
}

/* Where a strip lies. It is only prefetched, so a wrong guess costs nothing but time. */
typedef struct {
    const uint8_t *data, *scales, *zeros;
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

/* ---- Packed formats: weight = (unsigned code - zero) * scale ---- */

enum { QUADS = MZ_GROUP / 4 }; /* a lane holds a quad: 4 consecutive inputs of one row */

enum { PANEL_VECTORS = MZ_PANEL / LANES, MIDDLE_CODE = 128 };

/* Twice each FP4 value is an integer, and this much more is unsigned. Sums of 16 bits need it small. */
#ifdef HAS_BYTE_DOT
enum { FP4_ZERO = MIDDLE_CODE };
#else
enum { FP4_ZERO = 12 };
#endif

/* int5 with a byte for each code, laid out like int8. It exists only in a thread's scratch. */
#define INT5_BYTES ((mz_format)(MZ_MXFP4 + 1))

INLINE int has_byte_codes(mz_format format) { return format == MZ_INT8 || format == INT5_BYTES; }
INLINE int is_int5(mz_format format) { return format == MZ_INT5 || format == INT5_BYTES; }
INLINE int code_bits(mz_format format) { return format == MZ_INT8 ? 8 : is_int5(format) ? 5 : 4; }

INLINE size_t group_bytes(mz_format format) {
    return MZ_PANEL * MZ_GROUP * (has_byte_codes(format) ? 8 : code_bits(format)) / 8;
}

/* Our quantiser gives these a zero for each group. In its own steps it is below MIDDLE_CODE, like the codes. */
INLINE int is_narrow(mz_format format) { return is_int5(format) || format == MZ_INT4; }
INLINE int zero_steps(mz_format format) { return is_narrow(format) ? MIDDLE_CODE >> code_bits(format) : 1; }

/* The first group of the LANES rows that start at `row`, and the index of their first scale and zero. */
INLINE const uint8_t *first_codes(const mz_matrix *w, size_t row) {
    return w->data + row / MZ_PANEL * MZ_PANEL * w->row_bytes + row % MZ_PANEL * 4;
}

INLINE size_t first_scale(const mz_matrix *w, size_t row) {
    return row / MZ_PANEL * MZ_PANEL * w->row_scales + row % MZ_PANEL;
}

INLINE vi load_codes(mz_format format, const uint8_t *group, int quad) {
    enum { Z = FP4_ZERO };
    static const uint8_t FP4_CODES[16] = {Z, Z + 1, Z + 2, Z + 3, Z + 4, Z + 6, Z + 8, Z + 12,
                                          Z, Z - 1, Z - 2, Z - 3, Z - 4, Z - 6, Z - 8, Z - 12};
    if (has_byte_codes(format)) return vi_load(group + quad * MZ_PANEL * 4);
    const vi nibbles = (vi)((vu)vi_load(group + quad / 2 * MZ_PANEL * 4) >> quad % 2 * 4) & 0x0f0f0f0f;
    if (format == MZ_INT5) { /* the last line has the fifth bits, of quad i in bit i of each byte */
        const vu fifths = (vu)vi_load(group + QUADS / 2 * MZ_PANEL * 4);
        return nibbles | (vi)((quad < 4 ? fifths << (4 - quad) : fifths >> (quad - 4)) & 0x10101010);
    }
    return format == MZ_INT4 ? nibbles : vi_lookup(FP4_CODES, nibbles);
}

INLINE vf load_scales(mz_format format, const mz_matrix *w, size_t index) {
    if (format == MZ_MXFP4) return (vf)(vi_load_u8(w->scales + index) << 23) * 0.5f; /* the byte is an exponent */
    if (__builtin_expect(w->scale_format == MZ_BFLOAT16, 1)) return load_floats(MZ_BFLOAT16, w->scales, index);
    return w->scale_format == MZ_FLOAT16 ? load_floats(MZ_FLOAT16, w->scales, index)
                                         : load_floats(MZ_FLOAT32, w->scales, index);
}

INLINE vf load_zeros(mz_format format, const mz_matrix *w, size_t index) {
    if (format == MZ_MXFP4) return vf_set(FP4_ZERO);
    if (!w->zeros) return vf_set(1 << (code_bits(format) - 1));
    const vf zeros = vi_to_float(vi_load_u8(w->zeros + index));
    return format == MZ_INT8 ? zeros : zeros * (1.f / zero_steps(format));
}

INLINE size_t scale_bytes(const mz_matrix *w) { return w->format == MZ_MXFP4 ? 1 : float_bytes(w->scale_format); }

INLINE strip_place find_strip(const mz_matrix *stack, size_t index, size_t row) {
    const mz_matrix w = stack_item(stack, index);
    const size_t first = row * w.row_scales;
    return (strip_place){w.data + row * w.row_bytes, is_packed(w.format) ? w.scales + first * scale_bytes(&w) : NULL,
                         w.zeros ? w.zeros + first : NULL};
}

INLINE void prefetch(const uint8_t *start, size_t bytes) {
    for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch(start + i, 0, 2);
}

/* Bytes. On Zen 4, 2,048 is up to a quarter slower for a busy loop. On Zen 3, 4,096 is a tenth slower than 1,536. */
enum { STREAM_LEAD = LANES == 16 ? 4096 : 1536 };

/* For a loop that reads `bytes` of one long stream at each turn. A Zen 4 core's own prefetcher brings 26 GB/s of
   one stream, and instructions for every line, or several streams, only 20. But it falls behind a loop that is `busy`
   with arithmetic. So only that loop asks for every line, and a light one for every other.
   Skylake, which lacks VNNI, decodes 3 to 6% faster when every line is asked for, and into L1. */
INLINE void prefetch_stream(const uint8_t *now, const size_t bytes, const int busy) {
#ifdef HAS_BYTE_DOT
    UNROLLED (size_t i = 0; i < bytes; i += busy ? 64 : 128) prefetch(now + STREAM_LEAD + i, 1);
#else
    (void)busy;
    UNROLLED (size_t i = 0; i < bytes; i += 64) __builtin_prefetch(now + STREAM_LEAD + i, 0, 3);
#endif
}
