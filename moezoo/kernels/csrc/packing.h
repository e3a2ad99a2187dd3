/* Making packed matrices: from floats, or from codes in plain rows. A task is one panel.
   The bytes must be those of moezoo/formats on every CPU. So each division is a true one, and each product that is
   added to something is exact, so it does not matter whether the compiler fuses the two. */
#pragma once
#include "formats.h"

enum { INFINITE_BITS = 0x7f800000 };

INLINE size_t panel_count(size_t rows) { return round_up(rows, MZ_STRIP) / MZ_PANEL; }

/* From the quads of inputs 0 to 3 and 4 to 7. */
INLINE vi join_quads(vi first, vi second) { return first | (vi)((vu)second << 4); }

/* ---- Quantising. A lane is a row, so a group is MZ_GROUP vectors. ---- */

INLINE vf vf_clamp(vf x, float low, float high) { return vf_min(vf_set(high), vf_max(vf_set(low), x)); }

/* What lies outside the matrix reads as zero, which is within every group's range. */
INLINE void load_group(mz_format source, const mz_quantize *call, size_t row, size_t col, vi group[MZ_GROUP]) {
    const size_t rows = call->rows, cols = call->cols, row_bytes = cols * float_bytes(source);
    const uint8_t *values = call->values;
    const int is_inside = row + LANES <= rows && col + MZ_GROUP <= cols;
    for (size_t i = 0; i < MZ_GROUP; i += LANES) {
        if (is_inside) {
            UNROLLED (size_t r = 0; r < LANES; r++)
                group[i + r] = (vi)load_floats(source, values + (row + r) * row_bytes, col + i);
        } else {
            for (size_t r = 0; r < LANES; r++) group[i + r] = vi_set(0);
            for (size_t r = 0; r < LANES && row + r < rows; r++)
                group[i + r] = (vi)load_floats_upto(source, values + (row + r) * row_bytes, col + i, cols);
        }
        vi_transpose(group + i);
    }
}

/* These two put codes in place of the values, as `quantize_groups` does in int8.py and panels.py, and return scales. */
INLINE vf int8_codes(vi group[MZ_GROUP], vf largest) {
    const vf scale = as_scale(largest / 127.f);
    UNROLLED (int i = 0; i < MZ_GROUP; i++) group[i] = vf_to_int(vf_round((vf)group[i] / scale) + MIDDLE_CODE);
    return scale;
}

INLINE vf in_steps(vi values, vf scale) { return vf_round((vf)values / scale * 256.f) / 256.f; }

INLINE vf narrow_codes(mz_format format, vi group[MZ_GROUP], vi *zeros) {
    static const float TRIALS[3] = {0, -0.25f, 0.25f};
    const float top = (1 << code_bits(format)) - 1, steps = zero_steps(format);
    const float overhang = format == MZ_INT3 ? 0.25f : format == MZ_INT4 ? 0.125f : 0;
    vf low = vf_set(0), high = vf_set(0);
    UNROLLED (int i = 0; i < MZ_GROUP; i++) low = vf_min(low, (vf)group[i]), high = vf_max(high, (vf)group[i]);
    const vf first_scale = as_scale((high - low) / (top + 2 * overhang));
    vf least = vf_set(-MINUS_INFINITY), best_scale = first_scale, best_zero = vf_set(0);
    for (int width = 0; width < 3; width++) {
        const vf scale = as_scale((high - low) / (top + 2 * (overhang + TRIALS[width]))), ratio = scale / first_scale;
        const vf centred = top / 2 - (high + low) / 2.f / scale;
        vf zero[3], squares[3] = {0};
        UNROLLED (int shift = 0; shift < 3; shift++)
            zero[shift] = vf_clamp(vf_round((centred + TRIALS[shift]) * steps), 0, top * steps) * (1 / steps);
        for (int i = 0; i < MZ_GROUP; i++) {
            const vf value = in_steps(group[i], scale);
            UNROLLED (int shift = 0; shift < 3; shift++) {
                const vf level = value + zero[shift], miss = level - vf_clamp(vf_round(level), 0, top);
                squares[shift] = vf_fma(miss, miss, squares[shift]);
            }
        }
        UNROLLED (int shift = 0; shift < 3; shift++) {
            const vf error = squares[shift] * ratio * ratio;
            const vi is_better = error < least;
            least = vf_select(is_better, error, least);
            best_scale = vf_select(is_better, scale, best_scale);
            best_zero = vf_select(is_better, zero[shift], best_zero);
        }
    }
    for (int i = 0; i < MZ_GROUP; i++)
        group[i] = vf_to_int(vf_clamp(vf_round(in_steps(group[i], best_scale) + best_zero), 0, top));
    *zeros = vf_to_int(best_zero * steps);
    return best_scale;
}

INLINE vi quad_of(const vi codes[4]) {
    return (vi)((vu)codes[0] | (vu)codes[1] << 8 | (vu)codes[2] << 16 | (vu)codes[3] << 24);
}

/* LANES rows from `row`. `index` counts the groups of all panels. */
INLINE void quantize_group(mz_format format, const mz_quantize *call, size_t row, size_t col, size_t index) {
    vi group[MZ_GROUP], largest = {0}, zeros = {0};
    if (call->source == MZ_BFLOAT16) load_group(MZ_BFLOAT16, call, row, col, group);
    else if (call->source == MZ_FLOAT16) load_group(MZ_FLOAT16, call, row, col, group);
    else load_group(MZ_FLOAT32, call, row, col, group);
    UNROLLED (int i = 0; i < MZ_GROUP; i++) largest = vi_max(largest, group[i] & 0x7fffffff); /* NaN is the largest */
    const vi finite = largest < INFINITE_BITS, real = vi_lane_index() + (int32_t)row < (int32_t)call->rows;
    const vf scale =
        format == MZ_INT8 ? int8_codes(group, (vf)(largest & finite)) : narrow_codes(format, group, &zeros);
    for (size_t i = call->cols - col; i < MZ_GROUP; i++) group[i] = vi_set(0);

    uint8_t *lines = call->data + index * group_bytes(format) + row % MZ_PANEL * 4;
    vi quads[QUADS];
    UNROLLED (int quad = 0; quad < QUADS; quad++) quads[quad] = quad_of(group + 4 * quad) & real;
    UNROLLED (int step = 0; step < 4; step++) {
        const int width = 8 >> step, start = plane_start(format, width);
        if (!(code_bits(format) & width)) continue;
        vu plane[QUADS] = {0};
        UNROLLED (int quad = 0; quad < QUADS; quad++)
            plane[quad * width / 8] |= ((vu)quads[quad] >> start & plane_mask(width)) << quad * width % 8;
        UNROLLED (int line = 0; line < width; line++) vf_store(lines + (start + line) * LINE_BYTES, (vf)plane[line]);
    }
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    const size_t place = index * MZ_PANEL + row % MZ_PANEL;
    const vi bits = (vi)vf_select(finite, scale, (vf)vi_set(INFINITE_BITS)) & real;
    *(halves *)(call->scales + place) = __builtin_convertvector(bits >> 16, halves);
    if (format != MZ_INT8) vi_store_i8((int8_t *)call->zeros + place, zeros & real);
}

static void quantize_task(const void *context, size_t panel, int thread) {
    const mz_quantize call = *(const mz_quantize *)context;
    const size_t groups = ceil_div(call.cols, MZ_GROUP);
    (void)thread;
    for (size_t row = panel * MZ_PANEL; row < (panel + 1) * MZ_PANEL; row += LANES)
        for (size_t group = 0; group < groups; group++)
            quantize_group(call.format, &call, row, group * MZ_GROUP, panel * groups + group);
}

static mz_status quantize(mz_host *host, const mz_quantize *call) {
    run_light(host, quantize_task, call, panel_count(call->rows), call->rows * call->cols);
    return MZ_OK;
}

/* ---- Packing ---- */

/* The four codes in the low half of each lane, a byte for each. */
INLINE vi spread_nibbles(vi pairs) {
    const vi bytes = (pairs & 0xff) | (pairs & 0xff00) << 8;
    return (bytes | bytes << 4) & 0x0f0f0f0f;
}

/* LANES words of a row of codes, from byte `start`. What lies outside the matrix reads as zero. */
INLINE vi load_words(const mz_pack *call, size_t row, size_t start) {
    if (row >= call->rows || start >= call->row_bytes) return vi_set(0);
    const uint8_t *p = call->codes + row * call->row_bytes + start;
    return start + sizeof(vi) <= call->row_bytes ? vi_load(p) : vi_load_bytes(p, call->row_bytes - start);
}

static void pack_task(const void *context, size_t panel, int thread) {
    const mz_pack call = *(const mz_pack *)context;
    const size_t line_words = call.bits == 4 && !call.paired ? 2 : 1;
    (void)thread;
    for (size_t row = 0; row < MZ_PANEL; row += LANES) {
        uint8_t *out = call.data + panel * call.lines * LINE_BYTES + row * 4;
        for (size_t line = 0; line < call.lines;) {
            vi words[LANES];
            UNROLLED (size_t r = 0; r < LANES; r++)
                words[r] = load_words(&call, panel * MZ_PANEL + row + r, line * line_words * 4);
            vi_transpose(words);
            for (size_t i = 0; i < LANES && line < call.lines; i += line_words, line++) {
                vi codes = words[i];
                if (call.paired) codes = join_quads(spread_nibbles(codes), spread_nibbles(codes >> 16));
                else if (call.bits == 4) codes = join_quads(codes, words[i + 1]);
                vf_store(out + line * LINE_BYTES, (vf)codes);
            }
        }
    }
}

static mz_status pack(mz_host *host, const mz_pack *call) {
    run_light(host, pack_task, call, panel_count(call->rows), call->rows * call->row_bytes);
    return MZ_OK;
}

/* ---- Repacking another tool's blocks ---- */

/* One block of LANES rows from `row`, with a row in each lane. What lies outside the source reads as zero. */
INLINE void load_block_words(const mz_repack *call, size_t matrix, size_t row, size_t block, vi words[MZ_BLOCK_WORDS]) {
    const size_t row_bytes = call->blocks * call->block_bytes, size = call->count * call->rows * row_bytes;
    const size_t first = (matrix * call->rows + row) * row_bytes + block * call->block_bytes + call->first_byte;
    for (size_t word = 0; word < call->words; word += LANES) {
        const size_t start = first + 4 * word;
        const int is_inside = start + (LANES - 1) * row_bytes + sizeof(vi) <= size;
        if (is_inside && word + 1 == call->words) { /* as for a scale: one word is not worth a transpose */
            vi column = {0};
            UNROLLED (size_t r = 0; r < LANES; r++) column[r] = vi_broadcast(call->source + start + r * row_bytes)[0];
            words[word] = column;
            break;
        }
        if (is_inside) {
            UNROLLED (size_t r = 0; r < LANES; r++) words[word + r] = vi_load(call->source + start + r * row_bytes);
        } else {
            for (size_t r = 0, place = start; r < LANES; r++, place += row_bytes)
                words[word + r] =
                    place < size ? vi_load_bytes(call->source + place, min_size(size - place, sizeof(vi))) : vi_set(0);
        }
        vi_transpose(words + word);
    }
    words[MZ_BLOCK_WORDS - 1] = vi_set(-1);
}

static void repack_task(const void *context, size_t task, int thread) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    const mz_repack call = *(const mz_repack *)context;
    const size_t panels = panel_count(call.rows), matrix = task / panels, line_bytes = MZ_PANEL * call.item_bytes;
    vi words[MZ_BLOCK_WORDS] = {0};
    vu items[MZ_BLOCK_WORDS] = {0};
    (void)thread;
    for (size_t lane = 0; lane < MZ_PANEL; lane += LANES) {
        const size_t row = task % panels * MZ_PANEL + lane;
        const vi real = vi_lane_index() + (int32_t)row < (int32_t)call.rows;
        uint8_t *out = call.out + task * call.blocks * call.items * line_bytes + lane * call.item_bytes;
        for (size_t block = 0; block < call.blocks; block++) {
            load_block_words(&call, matrix, row, block, words);
            for (const uint32_t *move = call.moves; move < call.moves + 4 * call.move_count; move += 4) {
                const vu word = (vu)words[move[1] % MZ_BLOCK_WORDS];
                items[move[0] % MZ_BLOCK_WORDS] ^= (word << move[2] % 32 | word >> -move[2] % 32) & move[3];
            }
            for (size_t i = 0; i < call.items; i++, out += line_bytes) {
                const vi item = (vi)items[i] & real;
                items[i] = (vu){0};
                if (call.item_bytes == 4) vf_store(out, (vf)item);
                else if (call.item_bytes == 2) *(halves *)out = __builtin_convertvector(item, halves);
                else vi_store_i8((int8_t *)out, (vi)((vu)item << 24) >> 24);
            }
        }
    }
}

static mz_status repack(mz_host *host, const mz_repack *call) {
    const size_t bytes = call->count * call->rows * call->blocks * call->block_bytes;
    run_light(host, repack_task, call, call->count * panel_count(call->rows), bytes);
    return MZ_OK;
}
