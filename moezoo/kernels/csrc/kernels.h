/* The C interface of the kernels. Callers check every shape and size; only expert ids are checked here. */
#ifndef MOEZOO_KERNELS_H
#define MOEZOO_KERNELS_H
#include <stddef.h>
#include <stdint.h>

/* Packed matrices (docs/kernels.md): PANEL rows are interleaved, and GROUP inputs of a row share a scale.
   A STRIP of rows is the unit of work. Rows are padded to whole strips and inputs to whole groups. */
enum { MZ_PANEL = 16, MZ_GROUP = 32, MZ_STRIP = 32, MZ_MAX_THREADS = 1024, MZ_MAX_TAPS = 16 };

typedef enum { MZ_FLOAT32, MZ_BFLOAT16, MZ_FLOAT16, MZ_FP8, MZ_INT8, MZ_INT4, MZ_MXFP4 } mz_format;

/* A [rows, cols] matrix, or the first of a stack. Formats up to FP8 are plain rows; the others are packed. */
typedef struct {
    mz_format format, scale_format;
    size_t rows, cols;
    const uint8_t *data, *scales, *zeros;    /* zeros may be NULL */
    const float *bias;                       /* [rows] for each matrix, or NULL */
    size_t row_bytes;                        /* from row to row; a packed panel takes MZ_PANEL times this */
    size_t scale_rows, scale_cols;           /* the weights that share a scale; scale_cols is whole groups */
    size_t row_scales;                       /* scales along a row */
    size_t data_step, scale_step, zero_step; /* bytes from one matrix of a stack to the next */
} mz_matrix;

/* Threads and memory come from the host, so the ops need no libc and also run on an emulator's bare metal. */
typedef void mz_task(const void *job, size_t task, int thread);
typedef struct mz_host {
    int threads;
    void (*run)(struct mz_host *, mz_task *, const void *job, size_t tasks);
    void *(*reserve)(struct mz_host *, size_t bytes); /* once an op; aligned to 64 bytes, or NULL */
} mz_host;

/* Head h uses head_rows rows from first_row + h * head_step. An ordinary projection is one head with every row. */
typedef struct {
    mz_matrix weight;
    size_t tokens, heads, first_row, head_rows, head_step;
    int transposed; /* swaps the widths of x and out, and adds no bias */
    int exact;      /* 0 lets a kernel round the input to 8 or 16 bits */
    int precise;    /* keeps at least 14 bits of the input even so; for an ordinary projection, not joined */
    int joined;     /* the next struct in memory is another projection of the same x */
    const float *x; /* [tokens, heads, cols] */
    float *out;     /* [tokens, heads, head_rows] */
} mz_linear;

/* g = min(gate * gate_scale, limit); u = clamp(up, -limit, limit); result g * sigmoid(alpha * g) * (u + up_offset) */
typedef struct {
    float gate_scale, alpha, limit, up_offset;
} mz_activation;

typedef struct {
    mz_matrix gate, up, down;
    mz_activation activation;
    size_t experts, tokens, top_k;
    int exact;
    const float *x;       /* [tokens, hidden] */
    const int64_t *ids;   /* [tokens, top_k] */
    const float *weights; /* [tokens, top_k] */
    float *out;           /* [tokens, hidden] */
} mz_experts;

typedef struct {
    size_t rows, width;
    float eps;
    const float *x, *weight;
    float *out;
} mz_rms_norm;

/* Steps count floats, and are 0 along a broadcast axis. The last is 0 or 1. */
typedef struct {
    float *data;
    size_t steps[4];
} mz_operand;

/* out = clamp(function(x), low, high) * gain + offset */
typedef enum { MZ_IDENTITY, MZ_SILU, MZ_SOFTPLUS } mz_function;
typedef struct {
    size_t sizes[4];
    mz_function function;
    float low, high;
    mz_operand x, gain, offset, out;
} mz_combine;

/* float32 or float16 [batch, heads, rows, cols], with any strides but the last. */
typedef struct {
    mz_matrix first;   /* of one head; data_step leads to the next head */
    size_t batch_step; /* bytes */
} mz_heads;

/* Turns the first 2 * pairs channels of each head, which may be none, and stores the head: in a cache, for one. */
typedef struct {
    size_t batch, tokens, heads, pairs;
    int interleaved;        /* channel 2i pairs with 2i + 1, not i with i + pairs */
    const float *x;         /* [batch, tokens, heads, cols] */
    const float *cos, *sin; /* [batch, tokens, pairs] */
    mz_heads out;           /* the tokens are its last rows */
} mz_rope;

typedef struct {
    size_t tokens, experts, top_k, groups, top_groups;
    int sigmoid, normalize;
    float scale;
    const float *logits;         /* [tokens, experts] */
    const float *selection_bias; /* [experts], or NULL */
    int64_t *ids;                /* [tokens, top_k] */
    float *weights;              /* [tokens, top_k] */
} mz_route;

typedef struct {
    size_t batch, tokens, heads, kv_heads; /* the queries are the last `tokens` of the keys */
    size_t window;                         /* keys that a query sees, itself included */
    float scale;
    mz_heads keys, values;
    const float *queries; /* [batch, tokens, heads, key width] */
    size_t mask_step;     /* from one sequence's mask to the next */
    const uint8_t *mask;  /* [batch, keys], 0 for padding; or NULL */
    const float *sinks;   /* [heads], or NULL */
    float *out;           /* [batch, tokens, heads, value width] */
} mz_attention;

typedef struct {
    size_t batch, tokens, channels, taps;
    size_t slots, end;   /* the tokens lie just before `end`, after taps - 1 older ones */
    const float *x;      /* [batch, slots, channels] */
    const float *weight; /* [channels, taps] */
    const float *bias;   /* [channels], or NULL */
    float *out;          /* [batch, tokens, channels], after SiLU */
} mz_convolution;

typedef struct {
    size_t batch, tokens, groups, heads, width, size;
    const float *state;     /* [batch, heads, width, size] */
    const float *x;         /* [batch, tokens, heads, width] */
    const float *log_decay; /* [batch, tokens, heads] */
    const float *B, *C;     /* [batch, tokens, groups, size] */
    float *out, *new_state; /* like x and like state */
} mz_mamba;

typedef struct {
    size_t batch, tokens, heads, key_width, value_width;
    const float *state;         /* [batch, heads, key_width, value_width] */
    const float *q, *k, *decay; /* [batch, tokens, heads, key_width] */
    const float *v;             /* [batch, tokens, heads, value_width] */
    const float *beta;          /* [batch, tokens, heads] */
    float *out, *new_state;     /* like v and like state */
} mz_delta;

/* For sampling: in each block of scores, the sum of exp((score - best) * sharpness) over those above `floor`. */
typedef struct {
    size_t count, block;
    float best, sharpness, floor;
    const float *scores;
    float *out; /* [blocks]; the last may be partial */
} mz_chances;

typedef enum { MZ_LIMIT_READ, MZ_LIMIT_FLOAT, MZ_LIMIT_INT8 } mz_limit_kind;
typedef struct {
    mz_limit_kind kind;
    size_t count; /* bytes of memory to read, or multiply-adds to do, over all threads */
    const uint8_t *memory;
    size_t outputs;
    float *out; /* keeps the work from being optimised away */
} mz_limit;

/* The ops, compiled for one instruction set. */
typedef enum { MZ_OK, MZ_NO_MEMORY, MZ_BAD_EXPERT } mz_status;
typedef struct {
    const char *name;
    mz_status (*linear)(mz_host *, const mz_linear *);
    mz_status (*experts)(mz_host *, const mz_experts *);
    mz_status (*rms_norm)(mz_host *, const mz_rms_norm *);
    mz_status (*combine)(mz_host *, const mz_combine *);
    mz_status (*rope)(mz_host *, const mz_rope *);
    mz_status (*route)(mz_host *, const mz_route *);
    mz_status (*attention)(mz_host *, const mz_attention *);
    mz_status (*convolution)(mz_host *, const mz_convolution *);
    mz_status (*mamba)(mz_host *, const mz_mamba *);
    mz_status (*delta)(mz_host *, const mz_delta *);
    mz_status (*chances)(mz_host *, const mz_chances *);
    mz_status (*limit)(mz_host *, const mz_limit *);
} mz_isa;

/* The index-th instruction set that this CPU and OS can run, slowest first; NULL past the last. */
const mz_isa *mz_usable_isa(int index);

/* A host with OpenMP threads and heap memory. A long op calls `interrupted` now and then, on the calling thread;
   once that returns nonzero the remaining tasks are dropped, and the op's output is meaningless. */
typedef struct {
    mz_host base;
    int (*interrupted)(void);
    double next_poll;
    int stopped;
    void *memory;
    size_t memory_bytes;
    struct mz_team *team; /* inside mz_with_team, else NULL */
} mz_process_host;

mz_process_host mz_open_host(int threads, int (*interrupted)(void));
void mz_close_host(mz_process_host *host);

#endif
