// out = x w^T (+ bias) for up to TOKENS tokens, a multiple of 8. Constants: those of few.cuh, and Out.
// Every block needs all of x, so each of a cluster's blocks loads a share of it for all of them.
#include "gemm/few.cuh"

struct Memory {
    T x[STAGES][DEPTH][TOKENS * TILE];
    Weights w;
};

extern "C" __global__ void __launch_bounds__(128) __cluster_dims__(CLUSTER, 1, 1)
gemm_few(Matrix<Out> out, const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, Vector<float> bias, int m, int n,
         int k) {
    Memory& memory = shared_memory<Memory>();
    int steps = k / (DEPTH * TILE);
    auto fetch_x = [&](int step) {
        int own = blockIdx.x % CLUSTER * (DEPTH / CLUSTER), s = step % STAGES;
        x.load_tiles<false, CLUSTER>(memory.x[s][own], 0, step * DEPTH + own, memory.w.full[s]);
    };
    if (threadIdx.x == 0) x.prefetch(), memory.w.start(w, steps, sizeof(memory.x[0]));
    if constexpr (CLUSTER > 1) cluster_sync();
    else __syncthreads();
    wait_for_inputs();
    if (threadIdx.x == 0)
        for (int step = 0; step < smaller(steps, STAGES); step++) fetch_x(step);
    __syncwarp();

    Sums sums = {};
    memory.w.multiply(
        sums, steps, [&](int step, int i) { return memory.x[step % STAGES][i]; },
        [&](int step) { memory.w.fetch(w, step, sizeof(memory.x[0])), fetch_x(step); });

    UNROLL for (int i = 0; i < COLS / 2; i += 2) {
        int row = 16 * warp_id() + lane_id() / 4 + i / 2 % 2 * 8, col = blockIdx.x * COLS + i / 4 * 8 + lane_id() % 4 * 2;
        if (row >= m || col >= n) continue;
        float pair[2] = {sums[i], sums[i + 1]};
        UNROLL for (int j = 0; j < 2; j++)
            if (bias && col + j < n) pair[j] += bias[col + j];
        if (col + 1 < n) store(out[row] + col, pair);
        else out[row][col] = narrow<Out>(pair[0]);
    }
    if constexpr (CLUSTER > 1) cluster_sync();  // no block leaves while its loads are still on their way to others
}

LAUNCH(128, sizeof(Memory))
