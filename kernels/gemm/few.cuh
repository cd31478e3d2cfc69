// x w^T on Hopper for few tokens, in 16 bits, at the speed of reading w. A block takes COLS rows of w, which
// the copy engine brings DEPTH tiles at a time. The first STAGES are on their way before x exists.
//
// An output is one chain over K. For eight tokens its links set the pace, and those of mma.sync are the shorter.
// More tokens go to wgmma, which always takes 64 rows of x: any beyond the tokens are whatever follows, and are dropped.
#pragma once
#include "lib/common.cuh"
#include "lib/hopper.cuh"

constexpr int TILE = 64, PRODUCER = 128;  // the thread that fetches; the 128 before it multiply

// With mma.sync, the warps take turns at panels of 16 columns.
constexpr int PANELS = ceil_div(COLS, 64), SUMS = TOKENS == 8 ? 4 * PANELS : COLS / 2;
using Sums = float[SUMS];

// Where a thread's sum lies in the block's part of the product.
inline Cell cell_of(int i) {
    int down = 16 * warp_id() + lane_id() / 4 + i / 2 % 2 * 8, across = lane_id() % 4 * 2 + i % 2;
    return TOKENS == 8 ? Cell{across, i / 4 * 64 + down} : Cell{down, i / 4 * 8 + across};
}

template <int ROWS> struct Stage {
    T items[DEPTH][ROWS * TILE];

    const T* at(int row, int k) const { return items[0] + row * TILE + (k ^ row % 8 * 8); }
};

// A stage is free once all the blocks of a cluster have left it.
struct alignas(1024) Weights {
    Stage<COLS> stages[STAGES];
    u8 slack[larger(16, 8192 - sizeof stages)];  // wgmma reads 8 KB from x, which lies just before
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

    // x_at(step, token, k) is where eight values of a step's first tile of x lie. The next tile is X_TILE further.
    template <int X_TILE, class Where> void multiply(Sums& sums, int steps, Where x_at) {
        pin(sums);
        NO_UNROLL for (int step = 0; step < steps; step++) {
            full[step % STAGES].wait(step / STAGES % 2);
            if constexpr (TOKENS > 8) by_warpgroup(sums, stages[step % STAGES], x_at(step, 0, 0));
            else by_warp<X_TILE>(sums, stages[step % STAGES], [&](int token, int k) { return x_at(step, token, k); });
            int done = TOKENS > 8 ? step - 1 : step;
            if (done >= 0 && done + STAGES < steps) release(done % STAGES);
        }
        if constexpr (TOKENS > 8) wgmma_wait<0>();
        pin(sums);
    }

    // Addresses are worked out first, because any arithmetic between the links would lengthen them.
    template <int X_TILE, class Where> static void by_warp(Sums& sums, const Stage<COLS>& w, Where x_at) {
        if (16 * warp_id() >= COLS) return;
        u32 x_places[2], w_places[4][PANELS], x[4], panel[4];
        UNROLL for (int k = 0; k < 4; k++) {
            if (k % 2 == 0) x_places[k / 2] = shared_address(x_at(lane_id() % 8, 16 * k + lane_id() / 8 * 8));
            UNROLL for (int p = 0; p < PANELS; p++)
                w_places[k][p] = shared_address(w.at((64 * p + 16 * warp_id() + lane_id() % 16) % COLS, 16 * k + lane_id() / 16 * 8));
        }
        UNROLL for (int k = 0; k < 4 * DEPTH; k++) {
            if (k % 2 == 0) load_matrices<false>(x, x_places[k / 2 % 2] + k / 4 * X_TILE * 2);
            UNROLL for (int p = 0; p < PANELS; p++) {
                load_matrices<false>(panel, w_places[k % 4][p] + k / 4 * COLS * TILE * 2);
                mma_16x8x16<T>(sums + 4 * p, panel, x + k % 2 * 2);
            }
        }
    }

    // This step runs on, and the one before has ended.
    static void by_warpgroup(Sums& sums, const Stage<COLS>& w, const T* x) {
        u64 a = describe<true>(x, 0), b = describe<true>(&w, 0);
        wgmma_begin();
        UNROLL for (int k = 0; k < 4 * DEPTH; k++)  // descriptors count in 16 bytes
            wgmma<T, true, true>(sums, a + k / 4 * TOKENS * 8 + k % 4 * 2, b + k / 4 * COLS * 8 + k % 4 * 2);
        wgmma_commit();
        wgmma_wait<1>();
    }

    void release(int stage) {
        __syncwarp();
        if (lane_id() >= CLUSTER) return;
        if constexpr (CLUSTER == 1) empty[stage].arrive();
        else empty[stage].arrive_at(lane_id());
    }
};
