// d_keys = the gradients of b and c side by side, summed over the strips' parts in `key_partials`.
#include "mamba1/scan.cuh"

constexpr int WIDTH = SLICES * 2 * SLICE;  // of a strip's part

extern "C" __global__ void __launch_bounds__(THREADS) mamba1_add_keys(Matrix<T> d_keys, Matrix<float> key_partials, int tokens) {
    Cell cell = vector_of_thread<4>(WIDTH);
    wait_for_inputs();
    if (cell.row >= tokens) return;

    float sum[4] = {};
    _Pragma("unroll 8") for (int strip = 0; strip < STRIPS; strip++) {
        Quad<float> part = load<4>(key_partials[cell.row] + strip * WIDTH + cell.col);
        each_of_four([&](int i) { sum[i] += part[i]; });
    }
    store_quad<STATE>(d_keys[cell.row] + cell.col / SLICE % 2 * STATE, cell.col / (2 * SLICE) * SLICE + cell.col % SLICE, sum);
}

LAUNCH(THREADS, 0)
