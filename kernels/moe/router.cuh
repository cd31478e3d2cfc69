// A token's scores for the experts; mamba_rt/backends/interface/moe.py has the rules. A warp takes a token, and lane l
// holds the experts l, l + 32, ... Constants: EXPERTS, TOP_K, SIGMOID, NORMALIZE.
#pragma once
#include "lib/common.cuh"

constexpr int THREADS = 128, OWN = ceil_div(EXPERTS, 32);

inline int expert_of(int i) { return 32 * i + lane_id(); }

// Places beyond the last expert hold zeros.
struct Scores {
    float of[OWN];

    explicit Scores(const float* logits) {
        float top = -infinity();
        UNROLL for (int i = 0; i < OWN; i++) {
            of[i] = expert_of(i) < EXPERTS ? logits[expert_of(i)] : -infinity();
            top = fmaxf(top, of[i]);
        }
        if constexpr (SIGMOID) {
            UNROLL for (int i = 0; i < OWN; i++) of[i] = sigmoid(of[i]);
        } else {
            top = warp_reduce(top, [](float a, float b) { return fmaxf(a, b); });
            UNROLL for (int i = 0; i < OWN; i++) of[i] = fast_exp(of[i] - top);
            float inverse = fast_reciprocal(dot([](int) { return 1.f; }));
            UNROLL for (int i = 0; i < OWN; i++) of[i] *= inverse;
        }
    }

    // The sum over all experts of score * factor(i).
    template <class Factor> float dot(Factor factor) const {
        float sum = 0.f;
        UNROLL for (int i = 0; i < OWN; i++) sum = fmaf(of[i], factor(i), sum);
        return warp_sum(sum);
    }
};
