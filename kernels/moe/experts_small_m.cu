// out = x w_e^T where experts have few rows each, on the main loop of gemm/streamed.cuh. A tile has TOKENS rows.
#include "gemm/streamed.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
experts_small_m(Matrix<Out> out, Matrix<T> x, Matrix<T> w, Vector<int> expert_of_tile, int n, int k) {
    int across = ceil_div(n, ROWS), tile = blockIdx.x / across;
    wait_for_inputs();
    int expert = expert_of_tile[tile];
    if (expert < 0) return;

    out.data = out[tile * TOKENS], x.data = x[tile * TOKENS], w.data = w[i64(expert) * n];
    stream_weights(out, x, w, {}, blockIdx.x % across * ROWS, TOKENS, n, k, [] {});
}

LAUNCH(THREADS, STAGES * sizeof(Stage))
