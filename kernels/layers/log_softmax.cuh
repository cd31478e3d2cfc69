// The log-softmax of a row of f32 logits, by a block of THREADS threads that load VEC neighbours at a time.
// The loss, scoring and sampling all use this one function, so their log-probabilities have the same bits.
#pragma once
#include "lib/common.cuh"

struct LogSoftmax {
    float top, log_total;  // the largest logit, and the log of the sum of exp(logit - top)

    float of(float logit) const { return (logit - top) - log_total; }
};

// Reads the row once, and shows each vector that a thread loads to visit(column, vector).
template <class Visit> inline LogSoftmax log_softmax(const float* logits, int width, Visit visit) {
    constexpr int AHEAD = 7, STRIDE = VEC * THREADS;  // AHEAD loads are in flight
    float top = -1e30f, sum = 0.f;
    NO_UNROLL for (int first = VEC * threadIdx.x; first < width; first += AHEAD * STRIDE) {
        Packed<float, VEC> loaded[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) loaded[j] = load<VEC>(logits + first + j * STRIDE, first + j * STRIDE < width);
        UNROLL for (int j = 0; j < AHEAD; j++) {
            if (first + j * STRIDE >= width) break;
            visit(first + j * STRIDE, loaded[j]);
            float higher = top;
            UNROLL for (int i = 0; i < VEC; i++) higher = fmaxf(higher, loaded[j][i]);
            sum *= fast_exp(top - higher);
            UNROLL for (int i = 0; i < VEC; i++) sum += fast_exp(loaded[j][i] - higher);
            top = higher;
        }
    }
    float row_top = block_max<THREADS>(top);
    return {row_top, logf(block_sum<THREADS>(sum * fast_exp(top - row_top)))};
}
