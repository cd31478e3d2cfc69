// x w^T on Hopper for few tokens, in 16 bits, at the speed of reading w. A block takes TOKENS rows of x and COLS of w,
// which the copy engine brings DEPTH tiles at a time. The first STAGES are on their way before x exists.
// An output is one chain over K, and a link takes mma.sync half as long as wgmma.
#pragma once
#include "lib/common.cuh"
#include "lib/hopper.cuh"

constexpr int TILE = 64, PRODUCER = 128;  // the thread that fetches; the 128 before it multiply

// A warp takes 16 tokens, and OCTETS times eight columns.
constexpr int TOKEN_WARPS = ceil_div(TOKENS, 16), OCTETS = ceil_div(COLS / 8, 4 / TOKEN_WARPS);
using Sums = float[4 * OCTETS];

inline int first_token() { return warp_id() % TOKEN_WARPS * 16; }
inline int first_col() { return warp_id() / TOKEN_WARPS * OCTETS * 8; }

template <int ROWS> struct Stage {
    T items[DEPTH][ROWS * TILE];

    const T* at(int row, int k) const { return items[k / TILE] + row * TILE + (k % TILE ^ row % 8 * 8); }
};

// A stage is free once all the blocks of a cluster have left it.
struct alignas(1024) Weights {
    Stage<COLS> stages[STAGES];
    Barrier full[STAGES], empty[STAGES];

    // `extra` bytes of x will land on the same barrier.
    void fetch(const TensorMap& w, int left, int step, int extra) {
        full[step % STAGES].arrive_expecting(sizeof(stages[0]) + extra);
        w.load_tiles<true>(stages + step % STAGES, left, step * DEPTH, full[step % STAGES]);
    }

    void start(const TensorMap& w, int left, int steps, int extra) {
        for (int s = 0; s < STAGES; s++) full[s].init(1), empty[s].init(4 * CLUSTER);
        fence_shared();
        for (int step = 0; step < smaller(steps, STAGES); step++) fetch(w, left, step, extra);
    }

    // Fetches the steps that `start` left, each with its share of x, as their stages come free.
    template <class Fetch> void go_on(const TensorMap& w, int left, int steps, int extra, Fetch fetch_x) {
        for (int step = STAGES; step < steps; step++) {
            empty[step % STAGES].wait((step / STAGES - 1) % 2);
            fetch(w, left, step, extra), fetch_x(step);
        }
    }

    // x_at(step, token, k) is where eight values of x lie.
    template <class Where> void multiply(Sums& sums, int steps, Where x_at) {
        int lane = lane_id(), token = first_token() + lane % 8, along = lane / 8 * 8;
        NO_UNROLL for (int step = 0; step < steps; step++) {
            full[step % STAGES].wait(step / STAGES % 2);
            if (first_col() < COLS) {
                UNROLL for (int k = 0; k < DEPTH * TILE; k += 32) {
                    u32 upper[4], lower[4] = {}, w[4];
                    load_matrices<false>(upper, x_at(step, token, k + along));
                    if constexpr (TOKENS > 8) load_matrices<false>(lower, x_at(step, token + 8, k + along));
                    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                        load_matrices<false>(w, stages[step % STAGES].at((first_col() + 8 * octet + lane % 8) % COLS, k + along));
                        UNROLL for (int i = 0; i < 4; i += 2) {
                            u32 x[4] = {upper[i], lower[i], upper[i + 1], lower[i + 1]};
                            mma_16x8x16<T>(sums + 4 * octet, x, w + i);
                        }
                    }
                }
            }
            if (step + STAGES < steps) release(step % STAGES);
        }
    }

    void release(int stage) {
        __syncwarp();
        if (lane_id() >= CLUSTER) return;
        if constexpr (CLUSTER == 1) empty[stage].arrive();
        else empty[stage].arrive_at(lane_id());
    }
};
