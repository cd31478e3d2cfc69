// x w^T on Hopper for few tokens, in 16 bits, at the speed of reading w. A block takes COLS rows of w, which
// TMA brings DEPTH tiles at a time. The first STAGES are on their way before x exists.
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

// The warps that have any sums. Through a shuffle, so that the compiler knows that whole warps multiply.
constexpr int WARPS = TOKENS == 8 ? smaller(4, ceil_div(COLS, 16)) : 4;
inline bool multiplies() { return shuffle(warp_id(), 0) < WARPS; }

// Where a thread's sum lies in the block's part of the product.
inline Cell cell_of(int i) {
    int down = 16 * warp_id() + lane_id() / 4 + i / 2 % 2 * 8, across = lane_id() % 4 * 2 + i % 2;
    return TOKENS == 8 ? Cell{across, i / 4 * 64 + down} : Cell{down, i / 4 * 8 + across};
}

template <int ROWS> struct Stage {
    T items[DEPTH][ROWS * TILE];

    const T* at(int row, int k) const { return items[0] + row * TILE + (k ^ row % 8 * 8); }
};

// A step along K, and the stage that holds it.
struct Place {
    int step = 0, stage = 0, parity = 0;

    void advance() {
        step++;
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// A warp's operands of mma.sync for two links.
struct Fragments {
    u32 x[4], w[2 * PANELS][4];

    void add_to(Sums& sums) const {
        UNROLL for (int i = 0; i < 2 * PANELS; i++) mma_16x8x16<T>(sums + i % PANELS * 4, w[i], x + i / PANELS * 2);
    }
};

// A stage is free once all the blocks of a cluster have reached the next, so a single stage must hold all of K.
struct alignas(1024) Weights {
    Stage<COLS> stages[STAGES];
    u8 slack[larger(16, 8192 - sizeof stages)];  // wgmma reads 8 KB from x, which lies just before
    Barrier full[STAGES], empty[STAGES];

    // `extra` bytes of x will land on the same barrier.
    void fetch(const TensorMap& w, int left, int step, int extra) {
        full[step % STAGES].arrive_expecting(sizeof(stages[0]) + extra);
        w.load_tiles<true>(stages + step % STAGES, left, step * DEPTH, full[step % STAGES]);
    }

    // If a block that is a whole layer early asked for all stages at once, the small kernels that run meanwhile would queue
    // behind them. So THROTTLE they come one by one, and as many further steps come as far as L2. That allows no `extra`.
    template <bool THROTTLE = false> void start(const TensorMap& w, int left, int steps, int extra) {
        for (int s = 0; s < STAGES; s++) full[s].init(1), empty[s].init(WARPS * CLUSTER);
        fence_shared();
        for (int step = 0; step < smaller(steps, STAGES); step++) {
            if (THROTTLE && STAGES + step < steps) w.prefetch_tiles(left, (STAGES + step) * DEPTH);
            fetch(w, left, step, extra);
            if (THROTTLE) full[step].wait(0);
        }
    }

    // Fetches the steps that `start` left, each with its share of x, as their stages come free.
    template <class Fetch> void go_on(const TensorMap& w, int left, int steps, int extra, Fetch fetch_x) {
        for (int step = STAGES; step < steps; step++) {
            empty[step % STAGES].wait((step / STAGES - 1) % 2);
            fetch(w, left, step, extra), fetch_x(step);
        }
    }

    // x_at(place, token, k) is where eight values of a step's first tile of x lie. The next tile is X_TILE further.
    template <int X_TILE, class Where> void multiply(Sums& sums, int steps, Where x_at) {
        pin(sums);
        if constexpr (TOKENS > 8) by_warpgroup(sums, steps, x_at);
        else by_warp<X_TILE>(sums, steps, x_at);
        pin(sums);
    }

    // Links are loaded while those before are multiplied, since anything between two links lengthens the chain.
    template <int X_TILE, class Where> void by_warp(Sums& sums, int steps, Where x_at) {
        auto load_from = [&](Place place, int link) {
            Fragments loaded;
            int tile = link / 4, k = link % 4 * 16;
            load_matrices<false>(loaded.x, shared_address(x_at(place, lane_id() % 8, k + lane_id() / 8 * 8)) + tile * X_TILE * 2);
            UNROLL for (int i = 0; i < 2 * PANELS; i++) {
                int row = (i % PANELS * 64 + 16 * warp_id() + lane_id() % 16) % COLS;
                const T* w = stages[place.stage].at(row, k + i / PANELS * 16 + lane_id() / 16 * 8);
                load_matrices<false>(loaded.w[i], shared_address(w) + tile * COLS * TILE * 2);
            }
            return loaded;
        };
        Place place;
        full[0].wait(0);
        Fragments now = load_from(place, 0);
        NO_UNROLL while (place.step < steps) {
            UNROLL for (int link = 2; link < 4 * DEPTH; link += 2) {
                Fragments next = load_from(place, link);
                now.add_to(sums), now = next;
            }
            int done = place.stage;
            place.advance();
            if (place.step == steps) break;
            full[place.stage].wait(place.parity);
            Fragments next = load_from(place, 0);
            now.add_to(sums), now = next;
            release(done);
        }
        now.add_to(sums);
    }

    // A step runs on while the one before gives its stage back.
    template <class Where> void by_warpgroup(Sums& sums, int steps, Where x_at) {
        int previous = 0;
        NO_UNROLL for (Place place; place.step < steps; previous = place.stage, place.advance()) {
            u64 a = describe<true>(x_at(place, 0, 0), 0), b = describe<true>(stages + place.stage, 0);
            full[place.stage].wait(place.parity);
            wgmma_begin();
            UNROLL for (int k = 0; k < 4 * DEPTH; k++)  // descriptors count in 16 bytes
                wgmma<T, true, true>(sums, a + k / 4 * TOKENS * 8 + k % 4 * 2, b + k / 4 * COLS * 8 + k % 4 * 2);
            wgmma_commit();
            wgmma_wait<1>();
            if (place.step > 0) release(previous);
        }
        wgmma_wait<0>();
    }

    void release(int stage) {
        __syncwarp();
        if (lane_id() >= CLUSTER) return;
        if constexpr (CLUSTER == 1) empty[stage].arrive();
        else empty[stage].arrive_at(lane_id());
    }
};
