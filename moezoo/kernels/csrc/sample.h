/* Draws one token, as in ops/sample.py. Both cut-offs are found by bisection, among few tokens, so nothing is sorted.
 */
#pragma once
#include "common.h"

enum {
    SAMPLE_GROUP = 16 * LANES, /* scores, of which each lane has one maximum */
    MASS_BLOCK = 512,          /* weights that are added in float32 */
};

/* The tokens that may still be drawn, in order. The lists have room for a whole last vector. */
typedef struct {
    size_t count;
    float *scores, *weights;
    int32_t *tokens;
} candidates;

/* Missing lanes can never win. */
INLINE vf load_scores(const float *scores, size_t index, size_t count) {
    if (index + LANES <= count) return vf_load(scores + index);
    const size_t left = count - min_size(index, count);
    return vf_select(vi_lane_index() < (int32_t)left, vf_load_upto(scores + index, left), vf_set(MINUS_INFINITY));
}

/* The weight of the tokens from `first` to `end` that score above `floor`. Without weights, their number. */
static double mass_above(const float *scores, const float *weights, size_t first, size_t end, float floor) {
    double mass = 0;
    for (size_t block = first; block < end; block += MASS_BLOCK) {
        vf sum = vf_set(0);
        for (size_t i = block; i < min_size(block + MASS_BLOCK, end); i += LANES)
            sum +=
                vf_select(load_scores(scores, i, end) > floor, weights ? vf_load(weights + i) : vf_set(1), vf_set(0));
        mass += vf_sum(sum);
    }
    return mass;
}

/* A float's bits as an integer of the same order, or the reverse. */
INLINE vi in_order(vi bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
INLINE float from_order(int64_t rank) { return ((vf)in_order(vi_set((int32_t)rank)))[0]; }

/* The lowest score, up to `best`, above which there is less mass than `limit`. */
static float lowest_kept(const float *scores, const float *weights, size_t count, double limit, float best) {
    int64_t low = in_order((vi)vf_set(MINUS_INFINITY))[0];
    for (int64_t high = in_order((vi)vf_set(best))[0]; low < high;) {
        const int64_t middle = (low + high) >> 1;
        if (mass_above(scores, weights, 0, count, from_order(middle)) < limit) high = middle;
        else low = middle + 1;
    }
    return from_order(low);
}

/* Fills `maxima`, and returns the best score, or NaN if there is one. */
static float find_maxima(const mz_sample *call, float *maxima) {
    vf best = vf_set(MINUS_INFINITY);
    vi has_nan = {0};
    for (size_t start = 0; start < call->count; start += SAMPLE_GROUP, maxima += LANES) {
        vf largest = vf_set(MINUS_INFINITY);
        for (size_t i = start; i < min_size(start + SAMPLE_GROUP, call->count); i += LANES) {
            const vf scores = load_scores(call->scores, i, call->count);
            largest = vf_max(largest, scores), has_nan |= scores != scores;
        }
        vf_store(maxima, largest);
        best = vf_max(best, largest);
    }
    return vi_spread_max(-has_nan)[0] ? __builtin_nanf("") : vf_spread_max(best)[0];
}

/* Lists the tokens that score at least `floor`, and passes over each group that has none. */
static void list_candidates(const mz_sample *call, const float *maxima, float floor, candidates *list) {
    size_t count = 0;
    for (size_t start = 0; start < call->count; start += SAMPLE_GROUP, maxima += LANES) {
        if (vf_spread_max(vf_load(maxima))[0] < floor) continue;
        for (size_t token = start; token < min_size(start + SAMPLE_GROUP, call->count); token++) {
            list->scores[count] = call->scores[token], list->tokens[count] = (int32_t)token;
            count += call->scores[token] >= floor;
        }
    }
    list->count = count;
}

static void keep_candidates(candidates *list, float least_score, float least_weight) {
    size_t count = 0;
    for (size_t i = 0; i < list->count; i++) {
        const float score = list->scores[i], weight = list->weights[i];
        list->scores[count] = score, list->weights[count] = weight, list->tokens[count] = list->tokens[i];
        count += (score >= least_score) & (weight >= least_weight);
    }
    list->count = count;
}

INLINE double mass_of(const candidates *list, size_t first, size_t end) {
    return mass_above(list->scores, list->weights, first, min_size(end, list->count), MINUS_INFINITY);
}

/* Every candidate has a weight above zero, so rounding can do no harm by running on to the last. */
static size_t draw(const candidates *list, double uniform) {
    double left = uniform * mass_of(list, 0, list->count);
    size_t index = 0;
    for (double mass; index + MASS_BLOCK < list->count && (mass = mass_of(list, index, index + MASS_BLOCK)) <= left;)
        left -= mass, index += MASS_BLOCK;
    while (index + 1 < list->count && (left -= list->weights[index]) >= 0) index++;
    return (size_t)list->tokens[index];
}

static mz_status sample(mz_host *host, const mz_sample *call) {
    const size_t room = round_up(call->count + 1, SAMPLE_GROUP), groups = ceil_div(call->count, SAMPLE_GROUP);
    float *memory = host->reserve(host, 4 * room * sizeof(float));
    if (!memory) return MZ_NO_MEMORY;
    candidates list = {0, memory, memory + room, (int32_t *)(memory + 2 * room)};
    float *maxima = memory + 3 * room, floor = MINUS_INFINITY;
    const float best = find_maxima(call, maxima);
    *call->out = -1;
    if (best - best != 0) return MZ_OK;
    /* The k-th best of the maxima is no better than the k-th best score. */
    list_candidates(call, maxima, call->top_k ? lowest_kept(maxima, NULL, groups * LANES, call->top_k, best) : floor,
                    &list);
    if (call->top_k) floor = lowest_kept(list.scores, NULL, list.count, call->top_k, best);
    for (size_t i = 0; i < list.count; i += LANES) {
        const vf scores = load_scores(list.scores, i, list.count);
        vf_store(list.weights + i, vf_select(scores >= floor, vf_exp((scores - best) * call->sharpness), vf_set(0)));
    }
    const float least_weight = call->min_p > __FLT_MIN__ ? call->min_p : __FLT_MIN__;
    if (call->top_p < 1) {
        const double total = mass_of(&list, 0, list.count);
        /* Tokens this light could not together make up what lies outside the nucleus. */
        keep_candidates(&list, floor, (float)((1 - call->top_p) * total / (double)list.count / 2));
        floor = lowest_kept(list.scores, list.weights, list.count, call->top_p * total, best);
    }
    keep_candidates(&list, floor, least_weight);
    *call->out = (int64_t)draw(&list, call->uniform);
    return MZ_OK;
}
