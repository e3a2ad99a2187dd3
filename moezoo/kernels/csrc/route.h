/* From a router's logits to each token's experts and their weights. */
#pragma once
#include "rowwise.h"

typedef struct {
    const mz_route *call;
    size_t padded; /* experts, in whole vectors */
    uint8_t *spaces;
    size_t space_bytes;
} route_job;

/* The indices of the `count` largest values, largest first. Ties go to the lower index. */
static void pick_largest(const float *values, size_t total, size_t count, int64_t *best) {
    for (size_t i = 0, kept = 0; i < total; i++) {
        size_t place = kept;
        for (; place > 0 && values[i] > values[best[place - 1]]; place--)
            if (place < count) best[place] = best[place - 1];
        if (place < count) best[place] = (int64_t)i;
        kept += kept < count;
    }
}

static void score_by_sqrt_softplus(const mz_route *call, const float *logits, float *scores) {
    for (size_t e = 0; e < call->experts; e += LANES)
        vf_store(scores + e, vf_softplus(vf_load_upto(logits + e, call->experts - e)));
    for (size_t e = 0; e < call->experts; e++) scores[e] = __builtin_sqrtf(scores[e]);
}

static void score_experts(const mz_route *call, const float *logits, float *scores) {
    float largest = logits[0], sum = 0;
    for (size_t e = 1; e < call->experts; e++) largest = logits[e] > largest ? logits[e] : largest;
    for (size_t e = 0; e < call->experts; e += LANES) {
        const vf values = vf_load_upto(logits + e, call->experts - e);
        vf_store(scores + e, call->sigmoid ? vf_sigmoid(values) : vf_exp(values - largest));
    }
    if (call->sigmoid) return;
    for (size_t e = 0; e < call->experts; e++) sum += scores[e];
    for (size_t e = 0; e < call->experts; e++) scores[e] /= sum;
}

/* A group is worth its two best experts. The experts of the groups that lose cannot be chosen. */
static void drop_losing_groups(const mz_route *call, float *ranks, float *worth, int64_t *order) {
    const size_t size = call->experts / call->groups;
    for (size_t group = 0; group < call->groups; group++) {
        const float *members = ranks + group * size;
        int64_t best[2];
        pick_largest(members, size, 2, best);
        worth[group] = members[best[0]] + members[best[1]];
    }
    pick_largest(worth, call->groups, call->groups, order);
    for (size_t place = call->top_groups; place < call->groups; place++)
        for (size_t i = 0; i < size; i++) ranks[order[place] * size + i] = MINUS_INFINITY;
}

INLINE const int64_t *listed_experts(const mz_route *call, size_t token) {
    return call->table + call->token_ids[token] * call->top_k;
}

static void route_task(const void *context, size_t token, int thread) {
    const route_job *job = context;
    const mz_route *call = job->call;
    int64_t *order = (int64_t *)(job->spaces + thread * job->space_bytes), *ids = call->ids + token * call->top_k;
    float *scores = (float *)(order + job->padded), *ranks = scores + job->padded, *worth = ranks + job->padded;
    if (call->sqrt_softplus) score_by_sqrt_softplus(call, call->logits + token * call->experts, scores);
    else score_experts(call, call->logits + token * call->experts, scores);
    if (call->table) {
        for (size_t slot = 0; slot < call->top_k; slot++) ids[slot] = listed_experts(call, token)[slot];
    } else {
        for (size_t e = 0; e < call->experts; e++)
            ranks[e] = scores[e] + (call->selection_bias ? call->selection_bias[e] : 0);
        if (call->top_groups < call->groups) drop_losing_groups(call, ranks, worth, order);
        pick_largest(ranks, call->experts, call->top_k, ids);
    }
    float sum = 0;
    for (size_t slot = 0; slot < call->top_k; slot++) sum += scores[ids[slot]];
    const float divisor = call->normalize ? sum + 1e-20f : 1;
    for (size_t slot = 0; slot < call->top_k; slot++) {
        const float own = call->expert_scales ? call->expert_scales[ids[slot]] : 1;
        call->weights[token * call->top_k + slot] = scores[ids[slot]] / divisor * call->scale * own;
    }
}

static mz_status route(mz_host *host, const mz_route *call) {
    for (size_t token = 0; call->table && token < call->tokens; token++) {
        if ((uint64_t)call->token_ids[token] >= call->vocabulary) return MZ_BAD_TOKEN;
        for (size_t slot = 0; slot < call->top_k; slot++)
            if ((uint64_t)listed_experts(call, token)[slot] >= call->experts) return MZ_BAD_EXPERT;
    }
    route_job job = {.call = call, .padded = round_up(call->experts, 16)};
    job.space_bytes = job.padded * (sizeof(int64_t) + 3 * sizeof(float));
    job.spaces = host->reserve(host, host->threads * job.space_bytes);
    if (!job.spaces) return MZ_NO_MEMORY;
    run_light(host, route_task, &job, call->tokens, call->tokens * call->experts * call->top_k);
    return MZ_OK;
}
