// What the two kernels of a decode step share. The cache is cut into at most SPLITS spans, by the position alone.
// A team of LANES threads works on one head of one token, each thread on PIECES pieces of VEC channels.
#pragma once
#include "attention/attention.cuh"

constexpr int THREADS = 128, TEAMS = THREADS / LANES, OWN = PIECES * VEC;

inline int team() { return threadIdx.x / LANES; }
inline int member() { return threadIdx.x % LANES; }
inline int span_for(int past) { return larger(1, ceil_div(past, 64 * SPLITS)) * 64; }

// A thread's share of one head.
struct Channels {
    float values[OWN];

    static int column(int piece) { return (piece * LANES + member()) * VEC; }

    // Zeros where `valid` is false.
    template <class E> static Channels from(const E* head, bool valid = true) {
        Channels made;
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            auto packed = load<VEC>(head + column(piece), valid && column(piece) < HEAD_DIM);
            UNROLL for (int i = 0; i < VEC; i++) made.values[piece * VEC + i] = packed[i];
        }
        return made;
    }

    template <class E> void write(E* head, float factor = 1.f) const {
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            float scaled[VEC];
            UNROLL for (int i = 0; i < VEC; i++) scaled[i] = values[piece * VEC + i] * factor;
            if (column(piece) < HEAD_DIM) store(head + column(piece), scaled);
        }
    }

    // Over the whole head.
    float dot(const Channels& other) const {
        float sum = 0.f;
        UNROLL for (int i = 0; i < OWN; i++) sum = fmaf(values[i], other.values[i], sum);
        return warp_sum<LANES>(sum);
    }
};

// The softmax's sums over some tokens, divided by 2^peak. One token alone is {its score, 1, its value}.
struct Blend {
    float peak, total;
    Channels sum;

    static Blend empty() { return {LOWEST, 0.f, {}}; }

    void absorb(const Blend& other) {
        float higher = fmaxf(peak, other.peak), mine = fast_exp2(peak - higher), theirs = fast_exp2(other.peak - higher);
        peak = higher;
        total = fmaf(total, mine, other.total * theirs);
        UNROLL for (int i = 0; i < OWN; i++) sum.values[i] = fmaf(sum.values[i], mine, other.sum.values[i] * theirs);
    }
};

// Joins what all the teams have left in shared memory.
inline Blend join_teams(const Blend (&of_thread)[THREADS]) {
    Blend blend = of_thread[member()];
    UNROLL for (int other = 1; other < TEAMS; other++) blend.absorb(of_thread[other * LANES + member()]);
    return blend;
}
