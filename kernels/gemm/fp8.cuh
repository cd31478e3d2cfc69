// The main loop for fp8 operands, in the frame of ring.cuh.
#pragma once
#include "gemm/ring.cuh"
#include "lib/hopper_bytes.cuh"

// What one step's products are multiplied by: for a thread's two rows, and for each 128 columns.
struct StepScales {
    float rows[2], cols[ceil_div(COL_TILES, 2)];
};

// The tensor cores' own sums of fp8 are short, so each step starts anew and is added in f32, 128 columns at a time.
// One warpgroup adds while the other multiplies. scales_of(step) is called a step ahead, to hide its loads.
template <class Fp8, class ScalesOf>
inline void multiply_fp8(Sums& sums, Ring<Tiles>& ring, int steps, int warpgroup, ScalesOf scales_of) {
    float part[64] = {};
    StepScales coming = scales_of(0);
    for (int step = 0; step < steps; step++, ring.advance()) {
        StepScales scales = coming;
        coming = scales_of(smaller(step + 1, steps - 1));
        Tiles& stage = ring.filled();
        UNROLL for (int j = 0; j < COL_TILES; j += 2) {
            pin(part);
            wgmma_begin();
            wgmma_fp8<Fp8, false>(part, describe<true>(stage.a[warpgroup], 0), describe<true>(stage.b[j], 0));
            UNROLL for (int k = 1; k < 4; k++)
                wgmma_fp8<Fp8, true>(part, describe<true>(stage.a[warpgroup], k), describe<true>(stage.b[j], k));
            wgmma_commit();
            float factors[2] = {scales.rows[0] * scales.cols[j / 2], scales.rows[1] * scales.cols[j / 2]};
            wgmma_wait<0>();
            pin(part);
            if (j + 2 == COL_TILES) ring.release(ring.index);
            UNROLL for (int i = 0; i < 64; i++) sums[32 * j + i] = fmaf(part[i], factors[i / 2 % 2], sums[32 * j + i]);
        }
    }
}
