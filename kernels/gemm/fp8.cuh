// The main loop for fp8 operands, in the frame of ring.cuh.
#pragma once
#include "gemm/ring.cuh"
#include "lib/hopper_bytes.cuh"

// What one step's products are multiplied by: for a thread's two rows, and for each 128 columns.
struct StepScales {
    float rows[2], cols[ceil_div(COL_TILES, 2)];
};

// The tensor cores' own sums of fp8 are short, so each step starts anew and is added in f32, 128 columns at a time.
// One warpgroup adds while the other multiplies, which leaves no time between its own products. So it fetches the next
// step's scales and waits for the next stage while they run.
template <class Fp8, class NextScales>
inline void multiply_fp8(Sums& sums, Ring<Tiles>& ring, int steps, int warpgroup, NextScales next_scales) {
    float part[64] = {};
    StepScales coming = next_scales();
    ring.filled();
    for (int step = 0; step < steps; step++) {
        StepScales scales = coming;
        int index = ring.index;
        Tiles& stage = ring.memory.stages[index];
        UNROLL for (int j = 0; j < COL_TILES; j += 2) {
            pin(part);
            wgmma_begin();
            wgmma_fp8<Fp8, false>(part, describe<true>(stage.a[warpgroup], 0), describe<true>(stage.b, 4 * j));
            UNROLL for (int k = 1; k < 4; k++)
                wgmma_fp8<Fp8, true>(part, describe<true>(stage.a[warpgroup], k), describe<true>(stage.b, 4 * j + k));
            wgmma_commit();
            float factors[2] = {scales.rows[0] * scales.cols[j / 2], scales.rows[1] * scales.cols[j / 2]};
            if (j == 0 && step + 1 < steps) coming = next_scales();
            if (j + 2 == COL_TILES) {
                ring.advance();
                if (step + 1 < steps) ring.filled();
            }
            wgmma_wait<0>();
            pin(part);
            if (j + 2 == COL_TILES) ring.release(index);
            UNROLL for (int i = 0; i < 64; i++) sums[32 * j + i] = fmaf(part[i], factors[i / 2 % 2], sums[32 * j + i]);
        }
    }
}
