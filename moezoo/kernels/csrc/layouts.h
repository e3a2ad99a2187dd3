/* The formats of a matrix, and what sets each packed one apart. docs/format.md gives their bytes. */
#ifndef MOEZOO_LAYOUTS_H
#define MOEZOO_LAYOUTS_H

/* The codes themselves, or from a table. A MZ_NARROW_TABLE's levels span five or six bits. */
typedef enum { MZ_CODES, MZ_FP4, MZ_NONLINEAR, MZ_NARROW_TABLE, MZ_CODEBOOK } mz_levels;

/* What a span of inputs multiplies its block's scale, and minimum, by. */
typedef enum {
    MZ_NOTHING,
    MZ_SIGNED,       /* a signed byte */
    MZ_E4M3,         /* an FP8 byte */
    MZ_BYTE_PAIR,    /* a byte for the scale, then one for the minimum */
    MZ_NIBBLE_PAIR,  /* the same in one byte */
    MZ_WITH_INDICES, /* see codebooks.h */
    MZ_FLOAT_LINES,  /* no block's: after the codes, each span has a line of scales and one of zeros or minimums */
} mz_subscales;

typedef struct {
    const char *name;
    int lines; /* of a group in a panel; but for codebooks, that is a code's bits */
    mz_levels levels;
    int has_mins;
    int span; /* the inputs that share a subscale: 16 or 32 */
    mz_subscales subscales;
    int subscale_bytes; /* of a group in a row */
    int index_bits;     /* into the codebook */
} mz_layout;

/* Each has one float scale for a block of inputs, and perhaps a zero. */
#define MZ_SIMPLE_FORMATS(X)                                                                                           \
    X(MZ_INT8, "int8", 8, MZ_CODES, 0, 32, MZ_NOTHING, 0, 0)                                                           \
    X(MZ_INT6, "int6", 6, MZ_CODES, 0, 32, MZ_NOTHING, 0, 0)                                                           \
    X(MZ_INT5, "int5", 5, MZ_CODES, 0, 32, MZ_NOTHING, 0, 0)                                                           \
    X(MZ_INT4, "int4", 4, MZ_CODES, 0, 32, MZ_NOTHING, 0, 0)                                                           \
    X(MZ_INT3, "int3", 3, MZ_CODES, 0, 32, MZ_NOTHING, 0, 0)                                                           \
    X(MZ_MXFP4, "mxfp4", 4, MZ_FP4, 0, 32, MZ_NOTHING, 0, 0)

#define MZ_BLOCK_FORMATS(X)                                                                                            \
    X(MZ_AFFINE8, "affine8", 8, MZ_CODES, 1, 32, MZ_NOTHING, 0, 0)                                                     \
    X(MZ_AFFINE5, "affine5", 5, MZ_CODES, 1, 32, MZ_NOTHING, 0, 0)                                                     \
    X(MZ_AFFINE4, "affine4", 4, MZ_CODES, 1, 32, MZ_NOTHING, 0, 0)                                                     \
    X(MZ_NL4, "nl4", 4, MZ_NARROW_TABLE, 0, 32, MZ_SIGNED, 1, 0)                                                       \
    X(MZ_NL3, "nl3", 3, MZ_NARROW_TABLE, 0, 32, MZ_SIGNED, 1, 0)                                                       \
    X(MZ_NL2, "nl2", 2, MZ_NARROW_TABLE, 0, 32, MZ_SIGNED, 1, 0)                                                       \
    X(MZ_NVFP4, "nvfp4", 4, MZ_FP4, 0, 16, MZ_E4M3, 2, 0)                                                              \
    X(MZ_IQ4_NL, "iq4_nl", 4, MZ_NONLINEAR, 0, 32, MZ_NOTHING, 0, 0)                                                   \
    X(MZ_IQ4_XS, "iq4_xs", 4, MZ_NONLINEAR, 0, 32, MZ_SIGNED, 1, 0)                                                    \
    X(MZ_Q6_K, "q6_k", 6, MZ_CODES, 0, 16, MZ_SIGNED, 2, 0)                                                            \
    X(MZ_Q5_K, "q5_k", 5, MZ_CODES, 1, 32, MZ_BYTE_PAIR, 2, 0)                                                         \
    X(MZ_Q4_K, "q4_k", 4, MZ_CODES, 1, 32, MZ_BYTE_PAIR, 2, 0)                                                         \
    X(MZ_Q3_K, "q3_k", 3, MZ_CODES, 0, 16, MZ_SIGNED, 2, 0)                                                            \
    X(MZ_Q2_K, "q2_k", 2, MZ_CODES, 1, 16, MZ_NIBBLE_PAIR, 2, 0)

#define MZ_CODEBOOK_FORMATS(X)                                                                                         \
    X(MZ_IQ3_S, "iq3_s", 3, MZ_CODEBOOK, 0, 32, MZ_WITH_INDICES, 2, 9)                                                 \
    X(MZ_IQ3_XXS, "iq3_xxs", 3, MZ_CODEBOOK, 0, 32, MZ_WITH_INDICES, 0, 8)                                             \
    X(MZ_IQ2_S, "iq2_s", 2, MZ_CODEBOOK, 0, 16, MZ_WITH_INDICES, 2, 10)                                                \
    X(MZ_IQ2_XS, "iq2_xs", 2, MZ_CODEBOOK, 0, 16, MZ_WITH_INDICES, 1, 9)                                               \
    X(MZ_IQ2_XXS, "iq2_xxs", 2, MZ_CODEBOOK, 0, 32, MZ_WITH_INDICES, 0, 8)                                             \
    X(MZ_IQ1_M, "iq1_m", 1, MZ_CODEBOOK, 0, 16, MZ_WITH_INDICES, 3, 11)                                                \
    X(MZ_IQ1_S, "iq1_s", 1, MZ_CODEBOOK, 0, 32, MZ_WITH_INDICES, 2, 11)

/* These exist only in a thread's scratch, with a byte for each code. A SMALL one's span sums within 16 bits. */
#define MZ_WIDENED_FORMATS(X)                                                                                          \
    X(MZ_SMALL_32, "", 10, MZ_CODES, 0, 32, MZ_FLOAT_LINES, 0, 0)                                                      \
    X(MZ_SMALL_16, "", 12, MZ_CODES, 0, 16, MZ_FLOAT_LINES, 0, 0)                                                      \
    X(MZ_SMALL_MINS, "", 10, MZ_CODES, 1, 32, MZ_FLOAT_LINES, 0, 0)                                                    \
    X(MZ_CENTRED_32, "", 10, MZ_CODES, 0, 32, MZ_FLOAT_LINES, 0, 0)                                                    \
    X(MZ_CENTRED_16, "", 12, MZ_CODES, 0, 16, MZ_FLOAT_LINES, 0, 0)

#define MZ_PACKED_FORMATS(X) MZ_SIMPLE_FORMATS(X) MZ_BLOCK_FORMATS(X) MZ_CODEBOOK_FORMATS(X)
#define MZ_FORMAT_NAME(format, ...) format,
#define MZ_FORMAT_LAYOUT(format, ...) [format] = {__VA_ARGS__},

/* Formats before MZ_INT8 are plain rows. MZ_BLOCKS is for the cache alone: rows in which each group of signed bytes,
   or the last few, follow a bfloat16 scale. */
typedef enum {
    MZ_FLOAT32,
    MZ_BFLOAT16,
    MZ_FLOAT16,
    MZ_FP8,
    MZ_BLOCKS,
    MZ_PACKED_FORMATS(MZ_FORMAT_NAME) MZ_WIDENED_FORMATS(MZ_FORMAT_NAME) MZ_FIRST_WIDENED = MZ_SMALL_32
} mz_format;

static const mz_layout MZ_LAYOUTS[] = {MZ_PACKED_FORMATS(MZ_FORMAT_LAYOUT) MZ_WIDENED_FORMATS(MZ_FORMAT_LAYOUT)};

#endif
