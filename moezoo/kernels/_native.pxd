# The declarations of csrc/kernels.h.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "kernels.h" nogil:
    enum: MZ_PANEL, MZ_GROUP, MZ_STRIP, MZ_MAX_THREADS, MZ_MAX_KERNEL_SIZE, MZ_AXES
    ctypedef enum mz_format: MZ_FLOAT32, MZ_BFLOAT16, MZ_FLOAT16, MZ_FP8, MZ_BLOCKS, MZ_INT8, MZ_NVFP4, MZ_FIRST_WIDENED
    ctypedef struct mz_layout:
        const char *name
        int lines, has_mins, subscale_bytes, index_bits
    const mz_layout MZ_LAYOUTS[]
    enum: MZ_BLOCK_BYTES, MZ_BLOCK_WORDS
    ctypedef enum mz_status:
        MZ_OK, MZ_NO_MEMORY, MZ_BAD_EXPERT, MZ_BAD_TOKEN, MZ_BAD_STATE, MZ_OVERFLOW
        MZ_RANK_STOPPED, MZ_RANK_SILENT, MZ_RANK_UNLIKE
    ctypedef void mz_task(const void *job, size_t task, int thread) noexcept
    ctypedef struct mz_host:
        void (*run)(mz_host *, mz_task *, const void *job, size_t tasks) noexcept nogil
    ctypedef struct mz_matrix:
        mz_format format, scale_format
        size_t rows, cols, row_bytes, scale_rows, scale_cols, row_scales, data_step, scale_step, zero_step
        size_t row_subscales, subscale_step
        const uint8_t *data
        const uint8_t *scales
        const uint8_t *zeros
        const uint8_t *mins
        const uint8_t *subscales
        const uint32_t *codebook
        const float *bias
    ctypedef struct mz_linear:
        mz_matrix weight
        size_t tokens, heads, first_row, head_rows, head_step
        int transposed, is_gradient, exact, precise, joined
        const float *x
        float *out
    ctypedef enum mz_activation_kind: MZ_SWIGLU, MZ_GEGLU, MZ_RELU2
    ctypedef struct mz_activation:
        float gate_scale, alpha, limit, up_offset
        mz_activation_kind kind
    ctypedef struct mz_experts:
        mz_matrix gate, up, down
        mz_activation activation
        size_t experts, tokens, top_k
        int exact
        const float *x
        const int64_t *ids
        const float *weights
        float *out
        const int64_t *places
        size_t matrices
    ctypedef struct mz_routed:
        mz_matrix stack
        size_t count, choices, share, summed
        int transposed, exact
        const float *x
        const int64_t *ids
        float *out
    ctypedef struct mz_lookup:
        mz_matrix table
        size_t tokens
        const int64_t *ids
        float *out
        bint is_share
        size_t first
    ctypedef struct mz_angles:
        size_t tokens, pairs
        float amplitude
        const int64_t *positions
        const float *frequencies
        float *cos
        float *sin
    ctypedef struct mz_norm:
        size_t rows, width
        int centered
        float eps
        const float *x
        const float *weight
        const float *bias
        float *out
    ctypedef struct mz_operand:
        float *data
        size_t steps[5]
    ctypedef enum mz_function: MZ_IDENTITY, MZ_SILU, MZ_SOFTPLUS, MZ_SIGMOID, MZ_EXP, MZ_GELU
    ctypedef struct mz_combine:
        size_t sizes[5]
        mz_function function
        float low, high
        mz_operand x, gain, offset, out
    ctypedef struct mz_rope:
        size_t tokens, heads, width, pairs
        int interleaved, trailing
        const float *x
        const float *cos
        const float *sin
        float *out
    ctypedef struct mz_sinkhorn:
        size_t tokens, size, rounds
        float eps
        const float *logits
        float *out
    ctypedef struct mz_mix:
        size_t tokens, inputs, outputs, width
        const float *weights
        const float *streams
        float *out
    ctypedef struct mz_route:
        size_t tokens, experts, top_k, groups, top_groups, vocabulary
        int sigmoid, sqrt_softplus, normalize
        float scale
        const float *logits
        const float *selection_bias
        const float *expert_scales
        const int64_t *table
        const int64_t *token_ids
        int64_t *ids
        float *weights
    ctypedef struct mz_sequence:
        size_t start, count, past, padding, first
        mz_matrix held
        const float *state
        float *new_state
    ctypedef struct mz_batch:
        size_t count, tokens, rate
        mz_sequence *sequences
    ctypedef struct mz_store:
        const mz_batch *batch
        size_t heads, width
        const float *x
    ctypedef struct mz_attention:
        const mz_batch *keys
        const mz_batch *values
        const mz_batch *entries
        size_t heads, kv_heads, width, value_width, window, places
        int exact
        float scale
        const int32_t *selection
        const float *queries
        const float *sinks
        float *out
    ctypedef struct mz_attention_gradient:
        size_t tokens, heads, kv_heads, width, value_width
        float scale
        const float *queries
        const float *of_outputs
        const float *keys
        const float *values
        const float *key_channels
        float *of_queries
        float *of_keys
        float *of_values
    ctypedef struct mz_select:
        const mz_batch *keys
        size_t heads, width, pool, best, tail
        const float *queries
        const float *weights
        int32_t *out
    ctypedef struct mz_pool:
        const mz_batch *batch
        size_t pool, width
        const float *bias
        float *out
    ctypedef struct mz_compress:
        const mz_batch *batch
        size_t rate, width
        int overlap
        const float *bias
        int64_t *starts
        float *out
    ctypedef struct mz_convolution:
        const mz_batch *batch
        size_t channels, kernel_size
        const float *weight
        const float *bias
        float *out
    ctypedef struct mz_mamba:
        const mz_batch *batch
        size_t groups, heads, width, size
        const float *x
        const float *log_decay
        const float *B
        const float *C
        float *out
    ctypedef struct mz_delta:
        const mz_batch *batch
        size_t heads, key_heads, key_width, value_width, decays
        const float *q
        const float *k
        const float *decay
        const float *v
        const float *beta
        float *out
    ctypedef struct mz_sample:
        size_t count, top_k
        float sharpness, top_p, min_p
        double uniform
        const float *scores
        int64_t *out
    ctypedef struct mz_quantize:
        mz_format source, format
        size_t rows, cols
        const uint8_t *values
        uint8_t *data
        uint16_t *scales
        uint8_t *zeros
    ctypedef struct mz_round:
        size_t rows, level_count, trial_count
        const float *originals
        const float *values
        const float *feedback
        const float *importances
        const int32_t *levels
        const float *trials
        const float *units
        float *errors
        uint8_t *codes
        float *scales
    ctypedef struct mz_pack:
        size_t rows, row_bytes, lines
        int bits, paired
        const uint8_t *codes
        uint8_t *data
    ctypedef struct mz_repack:
        size_t count, rows, blocks, block_bytes, first_byte, words, items, item_bytes, move_count
        const uint32_t *moves
        const uint8_t *source
        uint8_t *out
    ctypedef enum mz_limit_kind: MZ_LIMIT_READ, MZ_LIMIT_FLOAT, MZ_LIMIT_INT8
    ctypedef struct mz_limit:
        mz_limit_kind kind
        size_t count, outputs
        const uint8_t *memory
        float *out
    ctypedef struct mz_isa:
        const char *name
        mz_status (*linear)(mz_host *, const mz_linear *) noexcept nogil
        mz_status (*experts)(mz_host *, const mz_experts *) noexcept nogil
        mz_status (*routed)(mz_host *, const mz_routed *) noexcept nogil
        mz_status (*lookup)(mz_host *, const mz_lookup *) noexcept nogil
        mz_status (*angles)(mz_host *, const mz_angles *) noexcept nogil
        mz_status (*norm)(mz_host *, const mz_norm *) noexcept nogil
        mz_status (*combine)(mz_host *, const mz_combine *) noexcept nogil
        mz_status (*rope)(mz_host *, const mz_rope *) noexcept nogil
        mz_status (*sinkhorn)(mz_host *, const mz_sinkhorn *) noexcept nogil
        mz_status (*mix)(mz_host *, const mz_mix *) noexcept nogil
        mz_status (*route)(mz_host *, const mz_route *) noexcept nogil
        mz_status (*store)(mz_host *, const mz_store *) noexcept nogil
        mz_status (*attention)(mz_host *, const mz_attention *) noexcept nogil
        mz_status (*attention_gradient)(mz_host *, const mz_attention_gradient *) noexcept nogil
        mz_status (*select)(mz_host *, const mz_select *) noexcept nogil
        mz_status (*pool)(mz_host *, const mz_pool *) noexcept nogil
        mz_status (*compress)(mz_host *, const mz_compress *) noexcept nogil
        mz_status (*convolution)(mz_host *, const mz_convolution *) noexcept nogil
        mz_status (*mamba)(mz_host *, const mz_mamba *) noexcept nogil
        mz_status (*delta)(mz_host *, const mz_delta *) noexcept nogil
        mz_status (*sample)(mz_host *, const mz_sample *) noexcept nogil
        mz_status (*quantize)(mz_host *, const mz_quantize *) noexcept nogil
        mz_status (*round)(mz_host *, const mz_round *) noexcept nogil
        mz_status (*pack)(mz_host *, const mz_pack *) noexcept nogil
        mz_status (*repack)(mz_host *, const mz_repack *) noexcept nogil
        mz_status (*limit)(mz_host *, const mz_limit *) noexcept nogil
    const mz_isa *mz_usable_isa(int index)
    int mz_request_tiles()
    ctypedef struct mz_parallel_for
    int mz_borrow_threads(mz_parallel_for *parallel_for)
    double mz_seconds()
    ctypedef struct mz_process_host:
        mz_host base
        int stopped, awaited_rank
        double timeout
    mz_process_host mz_open_host(int threads, int (*interrupted)() except -1 nogil)
    void mz_with_team(mz_process_host *host, void (*body)(void *) noexcept nogil, void *context)
    void mz_close_host(mz_process_host *host)
    ctypedef struct mz_ranks:
        int rank, size, descriptor
        double timeout
        void *memory
    ctypedef struct mz_rank_sum:
        mz_ranks ranks
        size_t rows, columns, start, width
        const float *x
        float *out
    size_t mz_shared_bytes(int ranks)
    mz_status mz_sum_over_ranks(mz_host *, const mz_rank_sum *)
