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

    // The share of token s's input that token t sees. The tokens of a block of BLOCK see each other.
    template <int BLOCK> float between(int t, int s) const {
        bool visible = (s <= (t | BLOCK - 1)) & (document[s] == document[t]);
        float share = fast_exp2(log2_sum[t] - log2_sum[s]);
        return visible ? share : 0.f;
    }

    float across() const { return from_start[CHUNK - 1]; }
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

// Padding has a log_decay and a weight of zero, and starts nothing.
inline void write_decays(Decays& out, float log_decay, float weight, bool starts_document) {
    __shared__ float terms[CHUNK], last_sum;
    __shared__ int starts[CHUNK];
    int t = threadIdx.x;
    terms[t] = log_decay * LOG2_E;
    starts[t] = starts_document;
    __syncthreads();

    float sum = 0.f;
    int document = 0, documents = 0;
    UNROLL for (int s = 0; s < CHUNK; s++) {
        documents += starts[s];
        if (s <= t) sum = starts[s] ? 0.f : sum + terms[s], document = documents;
    }
    if (t == CHUNK - 1) last_sum = sum;
    __syncthreads();

    out.log2_sum[t] = sum;
    out.weight[t] = weight;
    out.from_start[t] = document == 0 ? fast_exp2(sum) : 0.f;
    out.to_end[t] = document == documents ? fast_exp2(last_sum - sum) : 0.f;
    out.document[t] = document;
}

struct TokenGradients {
    float log_decay, weight;
    float skip;  // the whole chunk's
};

// A decay's gradient is the flow of every path that crosses it. The paths within the chunk enter
// `arriving` and `leaving` with the same values, so those that do not cross cancel.
inline TokenGradients read_gradients(const Decays& decays, const DecayGradients* parts, int count, bool starts_document) {
    __shared__ float net[CHUNK], to_end[CHUNK];
    __shared__ int document[CHUNK];
    int t = threadIdx.x;
    TokenGradients d = {};
    net[t] = to_end[t] = 0.f;
    document[t] = decays.document[t];
    for (const DecayGradients* part = parts; part < parts + count; part++) {
        float leaving = 0.f;
        UNROLL for (int warp = 0; warp < 4; warp++) {
            leaving += part->leaving[warp][t];
            d.log_decay += part->across[warp];
            d.skip += part->skip[warp];
        }
        net[t] += part->arriving[t] - leaving;
        to_end[t] += part->to_end[t] * decays.weight[t];
        d.weight += part->weight[t];
    }
    __syncthreads();

    UNROLL for (int s = 0; s < CHUNK; s++)
        if (document[s] == document[t]) d.log_decay += s < t ? to_end[s] : net[s];
    if (starts_document) d.log_decay = 0.f;
    return d;
}
