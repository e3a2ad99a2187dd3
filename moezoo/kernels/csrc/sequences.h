/* From a token of a pass to its sequence, and to its place in that sequence's state. */
#pragma once
#include "common.h"

INLINE size_t sequence_index(const mz_batch *batch, size_t token) {
    size_t low = 0;
    for (size_t high = batch->count; high - low > 1;) {
        const size_t middle = (low + high) / 2;
        if (batch->sequences[middle].start <= token) low = middle;
        else high = middle;
    }
    return low;
}

INLINE const mz_sequence *sequence_of(const mz_batch *batch, size_t token) {
    return batch->sequences + sequence_index(batch, token);
}

INLINE size_t position_of(const mz_sequence *sequence, size_t token) {
    return sequence->past + token - sequence->start;
}

INLINE size_t held_row(const mz_sequence *sequence, size_t token) {
    return position_of(sequence, token) - sequence->first;
}

/* The rows that a state has once this token is stored, counted from the sequence's start. */
INLINE size_t finished_rows(const mz_batch *batch, const mz_sequence *sequence, size_t token) {
    return quotient(position_of(sequence, token) + 1, batch->rate);
}

INLINE int same_sequences(const mz_batch *a, const mz_batch *b) {
    int same = a->count == b->count;
    for (size_t i = 0; same && i < a->count; i++)
        same = a->sequences[i].count == b->sequences[i].count && a->sequences[i].past == b->sequences[i].past;
    return same;
}

INLINE int holds_float32(const mz_batch *batch) {
    for (size_t i = 0; i < batch->count; i++)
        if (batch->sequences[i].held.format != MZ_FLOAT32) return 0;
    return 1;
}
