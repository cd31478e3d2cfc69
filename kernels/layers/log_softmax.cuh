// The log-softmax of a row of f32 logits. Sampling, scoring and both kernels for the loss use these functions, and the
// order of their sums depends on the row's width alone, so all their log-probabilities have the same bits.
//
// The row is cut into groups of 64. Four lanes hold a group as the tensor cores leave it: lane q has columns 8 j + 2 q
// and the next, for each j. One warp then merges the groups.
#pragma once
#include "lib/common.cuh"

constexpr int GROUP = 64;
constexpr float NO_LOGIT = -1e30f;

struct alignas(8) Mass {
    float top, sum;  // the largest logit, and the sum of exp(logit - top)

    float below(float higher) const { return sum * fast_exp(top - higher); }
};

struct LogSoftmax {
    float top, log_total;

    float of(float logit) const { return (logit - top) - log_total; }
};

// Also turns each logit into exp(logit - top).
inline Mass group_mass(float (&logits)[GROUP / 4]) {
    float top = NO_LOGIT, sum = 0.f;
    UNROLL for (int i = 0; i < GROUP / 4; i++) top = fmaxf(top, logits[i]);
    top = warp_reduce<4>(top, [](float a, float b) { return fmaxf(a, b); });
    UNROLL for (int i = 0; i < GROUP / 4; i++) sum += logits[i] = fast_exp(logits[i] - top);
    return {top, warp_sum<4>(sum)};
}

// Lane l of a warp adds groups l, l + 32 and so on.
struct MassOfRow {
    Mass own = {NO_LOGIT, 0.f};

    void add(Mass group) {
        float top = fmaxf(own.top, group.top);
        own = {top, own.below(top) + group.below(top)};
    }

    LogSoftmax finish() const {
        float top = block_max<32>(own.top);
        return {top, logf(warp_sum(own.below(top)))};
    }
};

// By a block of BLOCK threads. With WIDE, the width is even and the row starts on 8 bytes.
template <int BLOCK, bool WIDE> inline LogSoftmax log_softmax(const float* logits, int width) {
    constexpr int GROUPS = larger(BLOCK / 4, 32), STEP = WIDE ? 2 : 1;  // the groups of a round
    __shared__ Mass masses[GROUPS];
    __shared__ LogSoftmax result;
    MassOfRow row;
    for (int start = 0; start < width; start += GROUPS * GROUP) {
        for (int group = threadIdx.x / 4; group < GROUPS; group += BLOCK / 4) {
            float values[GROUP / 4];
            UNROLL for (int i = 0; i < GROUP / 4; i += STEP) {
                int col = start + group * GROUP + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
                auto loaded = load<STEP>(logits + col, col < width);
                UNROLL for (int k = 0; k < STEP; k++) values[i + k] = col < width ? loaded[k] : -infinity();
            }
            Mass mass = group_mass(values);
            if (threadIdx.x % 4 == 0) masses[group] = mass;
        }
        __syncthreads();
        if (warp_id() == 0)
            for (int group = lane_id(); group < GROUPS && start + group * GROUP < width; group += 32) row.add(masses[group]);
        __syncthreads();
    }
    if (warp_id() == 0) {
        LogSoftmax found = row.finish();
        if (lane_id() == 0) result = found;
    }
    __syncthreads();
    return result;
}
