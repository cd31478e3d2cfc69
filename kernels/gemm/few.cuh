// x w^T on Hopper for up to 64 tokens, in 16 bits, at the speed of reading w. A block takes COLS rows of w, which
// the copy engine brings DEPTH tiles at a time. The first STAGES are on their way before x exists.
// wgmma always takes 64 rows of x: those beyond the tokens are whatever follows, and their sums are dropped.
#pragma once
#include "lib/common.cuh"
#include "lib/hopper.cuh"

constexpr int TILE = 64, PRODUCER = 128;  // the thread that fetches; the 128 before it multiply

using Sums = float[COLS / 2];

struct alignas(1024) Weights {
    T tiles[STAGES][DEPTH][COLS * TILE];
    u8 slack[larger(16, 8192 - STAGES * DEPTH * COLS * TILE * 2)];  // wgmma reads 8 KB from x, which lies just before
    Barrier full[STAGES], empty[STAGES];

    // `extra` bytes of x will land on the same barrier.
    void fetch(const TensorMap& w, int step, int extra) {
        full[step % STAGES].arrive_expecting(sizeof(tiles[0]) + extra);
        w.load_tiles<true>(tiles[step % STAGES], blockIdx.x * COLS, step * DEPTH, full[step % STAGES]);
    }

    void start(const TensorMap& w, int steps, int extra) {
        for (int s = 0; s < STAGES; s++) full[s].init(1), empty[s].init(4);
        fence_shared();
        for (int step = 0; step < smaller(steps, STAGES); step++) fetch(w, step, extra);
    }

    // Fetches the steps that `start` left, each with its share of x, as their stages come free.
    template <class Fetch> void go_on(const TensorMap& w, int steps, int extra, Fetch fetch_x) {
        for (int step = STAGES; step < steps; step++) {
            empty[step % STAGES].wait((step / STAGES - 1) % 2);
            fetch(w, step, extra), fetch_x(step);
        }
    }

    // x_tile(step, i) is where a tile of x lies.
    template <class Where> void multiply(Sums& sums, int steps, Where x_tile) {
        pin(sums);
        NO_UNROLL for (int step = 0; step < steps; step++) {
            full[step % STAGES].wait(step / STAGES % 2);
            u64 a = describe<true>(x_tile(step, 0), 0), b = describe<true>(tiles[step % STAGES], 0);
            wgmma_begin();
            UNROLL for (int k = 0; k < 4 * DEPTH; k++) {  // descriptors count in 16 bytes
                int x_ahead = (x_tile(0, k / 4) - x_tile(0, 0)) / 8, w_ahead = k / 4 * COLS * 8;
                wgmma<T, true, true>(sums, a + x_ahead + k % 4 * 2, b + w_ahead + k % 4 * 2);
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (step > 0 && lane_id() == 0) empty[(step - 1) % STAGES].arrive();
        }
        wgmma_wait<0>();
        pin(sums);
    }
};
