/* The C interface of the kernels. Callers check every shape and size; the ops check only what is known as they run. */
#ifndef MOEZOO_KERNELS_H
#define MOEZOO_KERNELS_H
#include <stddef.h>
#include <stdint.h>

#include "layouts.h"

/* Packed matrices (docs/kernels.md): PANEL rows are interleaved, and GROUP inputs of a row share a scale.
   A STRIP of rows is the unit of work. Rows are padded to whole strips and inputs to whole groups. */
enum { MZ_PANEL = 16, MZ_GROUP = 32, MZ_STRIP = 32, MZ_MAX_THREADS = 1024, MZ_MAX_KERNEL_SIZE = 16, MZ_AXES = 5 };

enum { MZ_BLOCK_BYTES = 2 + MZ_GROUP };

/* A [rows, cols] matrix, or the first of a stack. */
typedef struct {
    mz_format format, scale_format;
    size_t rows, cols;
    const uint8_t *data, *scales, *zeros; /* zeros may be NULL */
    const uint8_t *mins, *subscales;      /* where the format has them; mins are stored like the scales */
    const uint32_t *codebook;             /* likewise */
    const float *bias;                    /* [rows] for each matrix, or NULL */
    size_t row_bytes;                     /* from row to row; a packed panel takes MZ_PANEL times this */
    size_t scale_rows, scale_cols;        /* the weights that share a scale; scale_cols is whole groups */
    size_t row_scales, row_subscales;     /* along a row */
    size_t data_step, scale_step, zero_step, subscale_step; /* bytes from one matrix of a stack to the next */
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
    int transposed;  /* swaps the widths of x and out, and adds no bias */
    int is_gradient; /* transposed, with one head of every row. Unless exact, the weights may be rounded again */
    int exact;       /* 0 lets a kernel round the input to 8 or 16 bits */
    int precise;     /* keeps at least 14 bits of the input even so; for an ordinary projection, not joined */
    int joined;      /* the next struct in memory is another projection of the same x */
    const float *x;  /* [tokens, heads, cols] */
    float *out;      /* [tokens, heads, head_rows] */
} mz_linear;

typedef enum {
    MZ_SWIGLU, /* g * sigmoid(alpha * g) * (u + up_offset); g = min(gate * gate_scale, limit), u = up within +-limit */
    MZ_GEGLU,  /* gelu(gate) * up, in GELU's tanh form */
    MZ_RELU2,  /* max(up, 0) squared */
} mz_activation_kind;
typedef struct {
    float gate_scale, alpha, limit, up_offset; /* of MZ_SWIGLU */
    mz_activation_kind kind;
} mz_activation;

typedef struct {
    mz_matrix gate, up, down; /* MZ_RELU2 has no gate */
    mz_activation activation;
    size_t experts, tokens, top_k;
    int exact;
    const float *x;        /* [tokens, hidden] */
    const int64_t *ids;    /* [tokens, top_k] */
    const float *weights;  /* [tokens, top_k] */
    float *out;            /* [tokens, hidden] */
    const int64_t *places; /* NULL, or [experts]: where each chosen one lies in the stacks, which then have */
    size_t matrices;       /* so many */
} mz_experts;

/* Choice i multiplies row i / share of x by matrix ids[i]. */
typedef struct {
    mz_matrix stack;
    size_t count, choices, share;
    int transposed, exact; /* as in mz_linear; a transposed product is a gradient */
    size_t summed;         /* choices whose results are added into one row of `out` */
    const float *x;
    const int64_t *ids; /* [choices] */
    float *out;         /* [choices / summed, rows], or cols if transposed */
} mz_routed;

typedef struct {
    mz_matrix table;
    size_t tokens;
    const int64_t *ids; /* [tokens] */
    float *out;         /* [tokens, cols] */
    int is_share;       /* of a larger table, from row `first` on. Other ids then give zeros */
    size_t first;
} mz_lookup;

/* The cosine and sine of position * frequency, times the amplitude. */
typedef struct {
    size_t tokens, pairs;
    float amplitude;
    const int64_t *positions; /* [tokens] */
    const float *frequencies; /* [pairs] */
    float *cos, *sin;         /* [tokens, pairs] */
} mz_angles;

/* RMS norm; or, if `centered`, layer norm. */
typedef struct {
    size_t rows, width;
    int centered;
    float eps;
    const float *x;
    const float *weight, *bias; /* [width], or NULL */
    float *out;
} mz_norm;

/* Steps count floats, and are 0 along a broadcast axis. The last is 0 or 1. */
typedef struct {
    float *data;
    size_t steps[MZ_AXES];
} mz_operand;

/* out = clamp(function(x), low, high) * gain + offset */
typedef enum { MZ_IDENTITY, MZ_SILU, MZ_SOFTPLUS, MZ_SIGMOID, MZ_EXP, MZ_GELU } mz_function;
typedef struct {
    size_t sizes[MZ_AXES];
    mz_function function;
    float low, high;
    mz_operand x, gain, offset, out;
} mz_combine;

/* Turns the first 2 * pairs channels of each head, or the last if `trailing`. */
typedef struct {
    size_t tokens, heads, width, pairs;
    int interleaved; /* channel 2i pairs with 2i + 1, not i with i + pairs */
    int trailing;
    const float *x;         /* [tokens, heads, width] */
    const float *cos, *sin; /* [tokens, pairs] */
    float *out;
} mz_rope;

/* A softmax of each row, then Sinkhorn's iteration, which starts and ends with the columns. */
typedef struct {
    size_t tokens, size, rounds;
    float eps;
    const float *logits; /* [tokens, size, size] */
    float *out;
} mz_sinkhorn;

typedef struct {
    size_t tokens, inputs, outputs, width;
    const float *weights; /* [tokens, inputs, outputs] */
    const float *streams; /* [tokens, inputs, width] */
    float *out;           /* [tokens, outputs, width] */
} mz_mix;

typedef struct {
    size_t tokens, experts, top_k, groups, top_groups;
    int sigmoid, sqrt_softplus; /* with neither, the scores are a softmax */
    int normalize;
    float scale;
    const float *logits;         /* [tokens, experts] */
    const float *selection_bias; /* [experts], or NULL */
    const float *expert_scales;  /* likewise */
    size_t vocabulary;
    const int64_t *table;     /* [vocabulary, top_k]: each token's experts; or NULL, for those that score best */
    const int64_t *token_ids; /* [tokens], with a table */
    int64_t *ids;             /* [tokens, top_k] */
    float *weights;           /* [tokens, top_k] */
} mz_route;

/* One sequence's share of a pass, and one of its states: a vector for each token and head, or a recurrent one. */
typedef struct {
    size_t start, count; /* its tokens among the pass's; at least one */
    size_t past;         /* its tokens before the pass */
    size_t padding;      /* a selection names a token by its position plus this */
    size_t first;        /* the position of the first row of `held` */
    mz_matrix held;      /* one head, up to the last new token; data_step leads to the next */
    const float *state;  /* before the pass */
    float *new_state;    /* after it */
} mz_sequence;

/* Ops read lengths and addresses from here as they run, so a recorded call serves any sequences. */
typedef struct {
    size_t count, tokens;
    mz_sequence *sequences; /* in order, with no token between them */
    size_t rate;            /* tokens to a row of `held`; above 1, a row is an entry that a run's last token writes */
} mz_batch;

typedef struct {
    const mz_batch *batch;
    size_t heads, width;
    const float *x; /* [tokens, heads, width] */
} mz_store;

/* The new tokens are already stored. A selection, or entries, need keys and values in one state. */
typedef struct {
    const mz_batch *keys, *values;
    const mz_batch *entries; /* or NULL. A token also sees the finished ones, and a selection then numbers these */
    size_t heads, kv_heads, width, value_width; /* a value is the first value_width channels of its row */
    size_t window;                              /* keys that a query sees, itself included */
    size_t places;
    int exact; /* 0 lets a kernel round queries, weights and a cache that is not float32 to bfloat16 */
    float scale;
    const float *queries;     /* [tokens, heads, width] */
    const int32_t *selection; /* [tokens, places]: the keys that each token sees, or -1; NULL for all */
    const float *sinks;       /* [heads], or NULL */
    float *out;               /* [tokens, heads, value_width] */
} mz_attention;

/* Of causal attention over one whole sequence. A size with a + is padded to whole strips. */
typedef struct {
    size_t tokens, heads, kv_heads, width, value_width;
    float scale;
    const float *queries, *of_outputs; /* [tokens, heads, width or value_width] */
    const float *keys, *values;        /* [kv_heads, tokens, width+ or value_width+] */
    const float *key_channels;         /* [kv_heads, width, tokens+]: the keys again */
    float *of_queries;                 /* [heads, width, tokens+] */
    float *of_keys, *of_values;        /* [heads, tokens, width+ or value_width+]; zeros, to which each head adds */
} mz_attention_gradient;

/* Each token keeps its `best` runs of `pool` tokens. A run's key is that of its last token.
   Of keys that have a rate, it keeps the best finished entries, and gives their numbers. */
typedef struct {
    const mz_batch *keys;
    size_t heads, width, pool, best;
    size_t tail;          /* 0, or pool - 1 more places for the token's own unfinished run */
    const float *queries; /* [tokens, heads, width] */
    const float *weights; /* [tokens, heads] */
    int32_t *out;         /* [tokens, best * pool + tail], with -1 in unused places */
} mz_select;

/* Head 0 of the state is keys and head 1 their gates, in float32. */
typedef struct {
    const mz_batch *batch;
    size_t pool, width;
    const float *bias; /* [pool, width] */
    float *out;        /* [tokens, width] */
} mz_pool;

/* The state is as in mz_pool. With `overlap` it is twice as wide as an entry, which pools the first half of the run
   before its own with the second half of its own. */
typedef struct {
    const mz_batch *batch;
    size_t rate, width;
    int overlap;
    const float *bias; /* [rate, the state's width] */
    int64_t *starts;   /* [tokens]: the position at which each token's run starts */
    float *out;        /* [tokens, width]; zeros for a token that ends no run */
} mz_compress;

/* The state is the inputs, as one head in float32. */
typedef struct {
    const mz_batch *batch;
    size_t channels, kernel_size;
    const float *weight; /* [channels, kernel_size] */
    const float *bias;   /* [channels], or NULL */
    float *out;          /* [tokens, channels], after SiLU */
} mz_convolution;

/* A state is [heads, width, size]. */
typedef struct {
    const mz_batch *batch;
    size_t groups, heads, width, size;
    const float *x;         /* [tokens, heads, width] */
    const float *log_decay; /* [tokens, heads] */
    const float *B, *C;     /* [tokens, groups, size] */
    float *out;             /* like x */
} mz_mamba;

/* A state is [heads, key_width, value_width]. */
typedef struct {
    const mz_batch *batch;
    size_t heads, key_heads, key_width, value_width;
    size_t decays;      /* of a head: 1, or key_width */
    const float *q, *k; /* [tokens, key_heads, key_width]; consecutive heads share a key head */
    const float *decay; /* [tokens, heads, decays] */
    const float *v;     /* [tokens, heads, value_width] */
    const float *beta;  /* [tokens, heads] */
    float *out;         /* like v */
} mz_delta;

/* Draws a token in proportion to exp(score * sharpness), from those that the three limits leave. */
typedef struct {
    size_t count, top_k; /* a top_k of 0 is no limit */
    float sharpness, top_p, min_p;
    double uniform;      /* from 0 to below 1 */
    const float *scores; /* [count] */
    int64_t *out;        /* the token; -1 if a score is NaN, or the best one is infinite */
} mz_sample;

/* From plain rows of floats to a packed matrix. A group with a value that is not finite gets an infinite scale. */
typedef struct {
    mz_format source, format; /* a float format, and an integer one */
    size_t rows, cols;
    const uint8_t *values;
    uint8_t *data;
    uint16_t *scales; /* bfloat16 */
    uint8_t *zeros;   /* unless MZ_INT8 */
} mz_quantize;

/* One group of inputs of a matrix, rounded with error feedback. Each array has a column of the matrix as a row. */
typedef struct {
    size_t rows;              /* a multiple of MZ_PANEL */
    const float *originals;   /* [MZ_GROUP, rows] */
    const float *values;      /* the same, with the feedback from the earlier groups */
    const float *feedback;    /* [MZ_GROUP, MZ_GROUP]: of an input's error, the share that goes to each later one */
    const float *importances; /* [MZ_GROUP] */
    size_t level_count, trial_count;
    const int32_t *levels; /* rising: 4, 8 or 16 from -32 to 31, or more that are consecutive */
    const float *trials;   /* scales, over the group's largest magnitude */
    const float *units;    /* NULL, or [rows]: a scale is then one of these times a signed byte */
    float *errors;         /* [MZ_GROUP, rows]: the originals less what they became */
    uint8_t *codes;        /* likewise */
    float *scales;         /* [rows] */
} mz_round;

/* From plain rows of codes to the data of a packed matrix. */
typedef struct {
    size_t rows, row_bytes, lines;
    int bits;   /* of a code: 4 or 8 */
    int paired; /* a byte holds two codes, the first in its low half, and not one */
    const uint8_t *codes;
    uint8_t *data; /* [panels, lines, 4 * MZ_PANEL] */
} mz_pack;

/* From rows of another tool's blocks to one part of a stack of packed matrices, by moving bits.
   A move is four words: item ^= (a word of the block, rotated left) & mask. The last word is always all ones. */
enum { MZ_BLOCK_WORDS = 64 };
typedef struct {
    size_t count, rows, blocks, block_bytes; /* matrices, and blocks in a row */
    size_t first_byte, words;                /* the part of a block that is read */
    size_t items, item_bytes;                /* what a block gives: up to MZ_BLOCK_WORDS items, of 1, 2 or 4 bytes */
    size_t move_count;
    const uint32_t *moves; /* [move_count, 4]: item, word, rotation, mask */
    const uint8_t *source;
    uint8_t *out; /* [count, panels, blocks * items, MZ_PANEL] */
} mz_repack;

typedef enum { MZ_LIMIT_READ, MZ_LIMIT_FLOAT, MZ_LIMIT_INT8 } mz_limit_kind;
typedef struct {
    mz_limit_kind kind;
    size_t count; /* bytes of memory to read, or multiply-adds to do, over all threads */
    const uint8_t *memory;
    size_t outputs;
    float *out; /* keeps the work from being optimised away */
} mz_limit;

typedef enum {
    MZ_OK,
    MZ_NO_MEMORY,
    MZ_BAD_EXPERT,
    MZ_BAD_TOKEN,
    MZ_BAD_STATE,
    MZ_OVERFLOW,
    MZ_RANK_STOPPED,
    MZ_RANK_SILENT,
    MZ_RANK_UNLIKE,
} mz_status;

/* The ops, compiled for one instruction set. */
typedef struct {
    const char *name;
    mz_status (*linear)(mz_host *, const mz_linear *);
    mz_status (*experts)(mz_host *, const mz_experts *);
    mz_status (*routed)(mz_host *, const mz_routed *);
    mz_status (*lookup)(mz_host *, const mz_lookup *);
    mz_status (*angles)(mz_host *, const mz_angles *);
    mz_status (*norm)(mz_host *, const mz_norm *);
    mz_status (*combine)(mz_host *, const mz_combine *);
    mz_status (*rope)(mz_host *, const mz_rope *);
    mz_status (*sinkhorn)(mz_host *, const mz_sinkhorn *);
    mz_status (*mix)(mz_host *, const mz_mix *);
    mz_status (*route)(mz_host *, const mz_route *);
    mz_status (*store)(mz_host *, const mz_store *);
    mz_status (*attention)(mz_host *, const mz_attention *);
    mz_status (*attention_gradient)(mz_host *, const mz_attention_gradient *);
    mz_status (*select)(mz_host *, const mz_select *);
    mz_status (*pool)(mz_host *, const mz_pool *);
    mz_status (*compress)(mz_host *, const mz_compress *);
    mz_status (*convolution)(mz_host *, const mz_convolution *);
    mz_status (*mamba)(mz_host *, const mz_mamba *);
    mz_status (*delta)(mz_host *, const mz_delta *);
    mz_status (*sample)(mz_host *, const mz_sample *);
    mz_status (*quantize)(mz_host *, const mz_quantize *);
    mz_status (*round)(mz_host *, const mz_round *);
    mz_status (*pack)(mz_host *, const mz_pack *);
    mz_status (*repack)(mz_host *, const mz_repack *);
    mz_status (*limit)(mz_host *, const mz_limit *);
} mz_isa;

/* The index-th instruction set that this CPU and OS can run, slowest first; NULL past the last. */
const mz_isa *mz_usable_isa(int index);

/* Linux kills a process that uses AMX's tiles without having been granted this. */
int mz_request_tiles(void);

/* Hands over torch_parallel_for. Returns whether this build needs it, having no OpenMP. */
typedef int32_t mz_parallel_for(int64_t first, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void *), void *);
int mz_borrow_threads(mz_parallel_for *parallel_for);

double mz_seconds(void);

/* A host with torch's threads and heap memory. A long op calls `interrupted` now and then, on the calling thread;
   once that returns nonzero the remaining tasks are dropped, and the op's output is meaningless. */
typedef struct {
    mz_host base;
    int (*interrupted)(void);
    double next_poll;
    int stopped;
    void *memory;
    size_t memory_bytes;
    struct mz_team *team; /* inside mz_with_team, else NULL */
    int awaited_rank;     /* with the next, what an error of a sum over ranks names */
    double timeout;
} mz_process_host;

mz_process_host mz_open_host(int threads, int (*interrupted)(void));
void mz_with_team(mz_process_host *host, void (*body)(void *), void *context);
void mz_close_host(mz_process_host *host);

/* The processes of one host, which have mapped one file. */
typedef struct {
    int rank, size, descriptor;
    double timeout;
    void *memory; /* of mz_shared_bytes */
} mz_ranks;

/* x stands in the columns from `start` on, among zeros. It needs an mz_process_host. */
typedef struct {
    mz_ranks ranks;
    size_t rows, columns, start, width;
    const float *x; /* [rows, columns] */
    float *out;     /* [rows, width] */
} mz_rank_sum;

size_t mz_shared_bytes(int ranks);
mz_status mz_sum_over_ranks(mz_host *host, const mz_rank_sum *call);

#endif
