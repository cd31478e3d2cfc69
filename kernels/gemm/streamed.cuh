// out = x w^T (+ bias) for a few tokens, in 16 bits or exact f32, at the speed of reading w.
// Constants: T, Out, TOKENS (a multiple of 8), and a block's ROWS of w, DEPTH and STAGES.
//
// The weights take the 16-row side of mma.sync and the tokens its 8-column side. In f32 a thread has
// the same outputs. Each is still one chain over K, so it has the bits that the large kernels give.
#pragma once
#include "lib/common.cuh"

constexpr int THREADS = 128;
constexpr int ROW_WARPS = ROWS / 16, TOKEN_WARPS = smaller(4 / ROW_WARPS, TOKENS / 8);
constexpr int OCTETS = TOKENS / 8 / TOKEN_WARPS;  // groups of 8 tokens for each warp
constexpr int PIECE = 16 / sizeof(T);             // values that one instruction moves

using Line = T[DEPTH + PIECE];  // padded, so that eight lines fall in different banks

struct alignas(16) Stage {
    Line w[ROWS], x[TOKENS];
};

template <int LINES> inline void fetch(Line* to, Matrix<T> from, int first, int rows, int step, int k) {
    constexpr int ACROSS = DEPTH / PIECE;
    int col = threadIdx.x % ACROSS * PIECE, inner = step * DEPTH + col;
    int bytes = sizeof(T) * larger(0, smaller(PIECE, k - inner));
    UNROLL for (int top = 0; top < LINES; top += THREADS / ACROSS) {
        int line = top + threadIdx.x / ACROSS;
        bool inside = bytes > 0 && first + line < rows;
        if (line < LINES) copy_async(to[line] + col, inside ? from[first + line] + inner : from.data, inside ? bytes : 0);
    }
}

// Adds a stage's share to a warp's sums, given its first lines of w and x.
template <class E> inline void multiply(float (&sums)[OCTETS][4], const Line* w, const Line* x) {
    int lane = lane_id();
    if constexpr (sizeof(E) == 4) {
        UNROLL for (int inner = 0; inner < DEPTH; inner += 4) {
            UNROLL for (int i = 0; i < 4 * OCTETS; i++) {
                auto weights = load<4>(w[lane / 4 + i / 2 % 2 * 8] + inner);
                auto inputs = load<4>(x[i / 4 * 8 + lane % 4 * 2 + i % 2] + inner);
                UNROLL for (int j = 0; j < 4; j++) sums[i / 4][i % 4] = fmaf(inputs[j], weights[j], sums[i / 4][i % 4]);
            }
        }
    } else {
        UNROLL for (int inner = 0; inner < DEPTH; inner += 32) {
            u32 weights[8], inputs[4];
            load_matrices<false>(weights, w[lane % 16] + inner + lane / 16 * 8);
            load_matrices<false>(weights + 4, w[lane % 16] + inner + 16 + lane / 16 * 8);
            UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                load_matrices<false>(inputs, x[8 * octet + lane % 8] + inner + lane / 8 * 8);
                mma_16x8x16<E>(sums[octet], weights, inputs);
                mma_16x8x16<E>(sums[octet], weights + 4, inputs + 2);
            }
        }
    }
}

// One block's columns of out, from `top` on. The first weights are on their way before it calls wait_for_x().
template <class Wait>
inline void stream_weights(Matrix<Out> out, Matrix<T> x, Matrix<T> w, Vector<float> bias, int top, int m, int n, int k, Wait wait_for_x) {
    auto& stages = shared_memory<Stage[STAGES]>();
    int steps = ceil_div(k, DEPTH), lane = lane_id();
    int row = warp_id() % ROW_WARPS * 16, token = warp_id() / ROW_WARPS * OCTETS * 8;

    for (int step = 0; step < smaller(steps, STAGES - 1); step++) fetch<ROWS>(stages[step].w, w, top, n, step, k);
    wait_for_x();
    for (int step = 0; step < STAGES - 1; step++) {
        if (step < steps) fetch<TOKENS>(stages[step].x, x, 0, m, step, k);
        commit_copies();
    }

    float sums[OCTETS][4] = {};
    for (int step = 0; step < steps; step++) {
        wait_copies<STAGES - 2>();
        __syncthreads();
        if (int ahead = step + STAGES - 1; ahead < steps) {
            fetch<ROWS>(stages[ahead % STAGES].w, w, top, n, ahead, k);
            fetch<TOKENS>(stages[ahead % STAGES].x, x, 0, m, ahead, k);
        }
        commit_copies();
        if (token < TOKENS) multiply<T>(sums, stages[step % STAGES].w + row, stages[step % STAGES].x + token);
    }

    UNROLL for (int i = 0; i < 4 * OCTETS; i++) {
        int out_row = token + i / 4 * 8 + lane % 4 * 2 + i % 2, out_col = top + row + lane / 4 + i / 2 % 2 * 8;
        float sum = sums[i / 4][i % 4];
        if (out_row < m && out_col < n) out[out_row][out_col] = narrow<Out>(bias ? sum + bias[out_col] : sum);
    }
}
