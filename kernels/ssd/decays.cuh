// The scalar side of the chunked scan: what a model's own kernels hand to it and get back.
// The functions here run in blocks of CHUNK threads, one for each token of a chunk and head.
#pragma once
#include "lib/common.cuh"

constexpr int CHUNK = 64;

struct alignas(16) Decays {
    float log2_sum[CHUNK];    // of the decays up to this token, since its document or the chunk began
    float weight[CHUNK];      // of this token's input
    float from_start[CHUNK];  // the share of the chunk's incoming state that this token sees
    float to_end[CHUNK];      // the share of this token's input that is left in the outgoing state
    int document[CHUNK];      // documents begun in the chunk so far

    // The share of token s's input that token t sees.
    float between(int t, int s) const {
        bool visible = (s <= t) & (document[s] == document[t]);
        float share = fast_exp2(log2_sum[t] - log2_sum[s]);
        return visible ? share : 0.f;
    }

    float across() const { return from_start[CHUNK - 1]; }

    // `last_sum` is the last token's `sum`. The state reaches only the first document, and only the last leaves any.
    void set(int t, float its_weight, float sum, float last_sum, bool in_first_document, bool in_last_document) {
        log2_sum[t] = sum;
        weight[t] = its_weight;
        from_start[t] = in_first_document ? fast_exp2(sum) : 0.f;
        to_end[t] = in_last_document ? fast_exp2(last_sum - sum) : 0.f;
    }
};

// One strip's and slice's part of the gradients. The "flow" of a path is its value times its gradient.
struct alignas(16) DecayGradients {
    float arriving[CHUNK];    // flow into token t, from the incoming state and the chunk's tokens
    float leaving[4][CHUNK];  // flow from token s to the chunk's tokens, by warp
    float to_end[CHUNK];      // flow from token s into the outgoing state
    float weight[CHUNK];
    float across[4];  // flow from the incoming state to the outgoing, by warp
    float skip[4];
};

// The sum of `value` over this token and those before it in its document, or else those after it.
// The order of its additions depends on the tokens that it covers alone. `terms` learns what they add, in turn.
constexpr int ADDENDS = 6;

template <bool AFTER = false> inline float running_sum(float value, int document, float* terms = nullptr) {
    __shared__ float edge_sum;
    __shared__ int edge_document;
    auto add = [&](int round, bool counts, float term) {
        if (terms) terms[round] = counts ? term : 0.f;
        if (counts) value += term;
    };
    UNROLL for (int round = 0; round < ADDENDS - 1; round++) {
        int other = lane_id() + (AFTER ? 1 : -1) * (1 << round), its_document = shuffle(document, other);
        add(round, other >= 0 && other < 32 && its_document == document, shuffle(value, other));
    }
    if (threadIdx.x == (AFTER ? 32 : 31)) edge_sum = value, edge_document = document;
    __syncthreads();
    add(ADDENDS - 1, warp_id() % 2 != AFTER && edge_document == document, edge_sum);
    return value;
}

// Padding has a log_decay and a weight of zero, and starts nothing. A block may also have a second CHUNK threads
// that repeat the first.
inline void write_decays(Decays& out, float log_decay, float weight, bool starts_document) {
    __shared__ u32 starts[2];
    __shared__ float last_sum;
    int t = threadIdx.x % CHUNK;
    u32 votes = __ballot_sync(~0u, starts_document);
    if (threadIdx.x == t && lane_id() == 0) starts[t / 32] = votes;
    __syncthreads();

    int document = __popc(votes << (31 - lane_id())) + (t < 32 ? 0 : __popc(starts[0]));
    int documents = __popc(starts[0]) + __popc(starts[1]);
    float sum = running_sum(starts_document ? 0.f : log_decay * LOG2_E, document);
    if (threadIdx.x == CHUNK - 1) last_sum = sum;
    __syncthreads();

    if (threadIdx.x >= CHUNK) return;
    out.set(t, weight, sum, last_sum, document == 0, document == documents);
    out.document[t] = document;
}

// The same bits from one warp, with no barrier, for a chunk of one document. Lane l has the tokens l and 32 + l.
inline void write_decays_by_warp(Decays& out, const float (&log_decays)[2], const float (&weights)[2], bool starts_document) {
    float sums[2] = {starts_document && lane_id() == 0 ? 0.f : log_decays[0] * LOG2_E, log_decays[1] * LOG2_E};
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
        UNROLL for (float& sum : sums)
            if (float earlier = shuffle(sum, lane_id() - gap); lane_id() >= gap) sum += earlier;
    }
    sums[1] += shuffle(sums[0], 31);
    float last_sum = shuffle(sums[1], 31);
    UNROLL for (int half = 0; half < 2; half++)
        out.set(32 * half + lane_id(), weights[half], sums[half], last_sum, !starts_document, true);
}

struct TokenGradients {
    float log_decay, weight;
    float skip;  // the whole chunk's
};

// A decay's gradient is the flow of every path that crosses it. The paths within the chunk enter
// `arriving` and `leaving` with the same values, so those that do not cross cancel.
inline TokenGradients read_gradients(const Decays& decays, const DecayGradients* parts, int count, bool starts_document) {
    int t = threadIdx.x, document = decays.document[t];
    TokenGradients d = {};
    float net = 0.f, to_end = 0.f;  // the second is that of the token before
    for (const DecayGradients* part = parts; part < parts + count; part++) {
        float leaving = 0.f;
        UNROLL for (int warp = 0; warp < 4; warp++) {
            leaving += part->leaving[warp][t];
            d.log_decay += part->across[warp];
            d.skip += part->skip[warp];
        }
        net += part->arriving[t] - leaving;
        if (t > 0 && !starts_document) to_end += part->to_end[t - 1] * decays.weight[t - 1];
        d.weight += part->weight[t];
    }
    d.log_decay += running_sum<true>(net, document) + running_sum(to_end, document);
    if (starts_document) d.log_decay = 0.f;
    return d;
}
