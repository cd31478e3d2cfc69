// out = x w^T (+ bias). A block takes TOKENS rows of x. Constants: those of small_m.cuh, and Out.
// The CLUSTER blocks of a cluster sit side by side, and take turns to fetch x for all.
#include "gemm/small_m.cuh"

struct SharedStorage {
    Stage<TOKENS> x[STAGES];
    Weights w;
};

extern "C" __global__ void __launch_bounds__(PRODUCER + 32, 2) __cluster_dims__(CLUSTER, 1, 1)
gemm_small_m_hopper(Matrix<Out> out, const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, Vector<float> bias,
         int m, int n, int k) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int steps = k / (DEPTH * TILE), across = ceil_div(n, COLS * CLUSTER) * CLUSTER;
    int top = blockIdx.x / across * TOKENS, left = blockIdx.x % across * COLS;
    auto fetch_x = [&](int step) {
        if (step % CLUSTER == blockIdx.x % CLUSTER)
            x.load_tiles<false, CLUSTER>(memory.x + step % STAGES, top, step * DEPTH, memory.w.full[step % STAGES]);
    };
    if (threadIdx.x == PRODUCER) x.prefetch(), memory.w.start(w, left, steps, sizeof(memory.x[0]));
    if constexpr (CLUSTER > 1) cluster_sync();
    else __syncthreads();
    wait_for_inputs();

    if (multiplies()) {
        Sums sums = {};
        auto x_at = [&](Place place, int token, int at) { return memory.x[place.stage].at(token, at); };
        memory.w.multiply<TOKENS * TILE>(sums, steps, x_at);

        constexpr int RUN = TOKENS == 8 ? 1 : 2;  // of neighbours among the sums
        int rows = smaller(TOKENS, m - top), cols = smaller(COLS, n - left);
        UNROLL for (int i = 0; i < SUMS; i += RUN) {
            auto [row, col] = cell_of(i);
            if (row >= rows || col >= cols) continue;
            float run[RUN];
            UNROLL for (int j = 0; j < RUN; j++) run[j] = bias && col + j < cols ? sums[i + j] + bias[left + col + j] : sums[i + j];
            if (col + RUN <= cols) store(out[top + row] + left + col, run);
            else out[top + row][left + col] = narrow<Out>(run[0]);
        }
    } else if (threadIdx.x == PRODUCER) {
        for (int step = 0; step < smaller(steps, STAGES); step++) fetch_x(step);
        memory.w.go_on(w, left, steps, sizeof(memory.x[0]), fetch_x);
    }
    if constexpr (CLUSTER > 1) cluster_sync();  // no block leaves while its copies to another are on their way
}

LAUNCH(PRODUCER + 32, sizeof(SharedStorage))
