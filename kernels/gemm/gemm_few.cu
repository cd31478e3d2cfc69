// out = x w^T (+ bias) for up to TOKENS tokens, a multiple of 8. Constants: those of few.cuh, and Out.
#include "gemm/few.cuh"

struct Memory {
    T x[STAGES][DEPTH][TOKENS * TILE];
    Weights w;
};

extern "C" __global__ void __launch_bounds__(PRODUCER + 32)
gemm_few(Matrix<Out> out, const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, Vector<float> bias,
         int m, int n, int k) {
    Memory& memory = shared_memory<Memory>();
    int steps = k / (DEPTH * TILE);
    auto fetch_x = [&](int step) { x.load_tiles<false>(memory.x[step % STAGES], 0, step * DEPTH, memory.w.full[step % STAGES]); };
    if (threadIdx.x == PRODUCER) x.prefetch(), memory.w.start(w, steps, sizeof(memory.x[0]));
    __syncthreads();
    wait_for_inputs();
    if (shuffle(warp_id(), 0) == PRODUCER / 32) {
        if (lane_id() > 0) return;
        for (int step = 0; step < smaller(steps, STAGES); step++) fetch_x(step);
        return memory.w.go_on(w, steps, sizeof(memory.x[0]), fetch_x);
    }

    Sums sums = {};
    memory.w.multiply(sums, steps, [&](int step, int i) { return memory.x[step % STAGES][i]; });

    UNROLL for (int i = 0; i < COLS / 2; i += 2) {
        int row = 16 * warp_id() + lane_id() / 4 + i / 2 % 2 * 8, col = blockIdx.x * COLS + i / 4 * 8 + lane_id() % 4 * 2;
        if (row >= m || col >= n) continue;
        float pair[2] = {sums[i], sums[i + 1]};
        UNROLL for (int j = 0; j < 2; j++)
            if (bias && col + j < n) pair[j] += bias[col + j];
        if (col + 1 < n) store(out[row] + col, pair);
        else out[row][col] = narrow<Out>(pair[0]);
    }
}

LAUNCH(PRODUCER + 32, sizeof(Memory))
