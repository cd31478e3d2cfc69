// out = a b (+ bias) (+ out), for any GPU, element type, shape and alignment.
// Constants: T, Out, TF32, ALIGNED, A_K_IN_ROW and B_K_IN_ROW (how each operand is stored), ACCUMULATE,
// and a block's share of out, ROW_TILES x COL_TILES tiles. Slice s of K writes rows from s * slice_rows.
#include "gemm/stages.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
gemm_tiled(Matrix<Out> out, Matrix<T> a, Matrix<T> b, Vector<float> bias, int m, int n, int k, int slice_k, int slice_rows) {
    int across = ceil_div(n, COL_TILES * TILE), down = ceil_div(m, ROW_TILES * TILE);
    int left = blockIdx.x % across * COL_TILES * TILE, top = blockIdx.x / across % down * ROW_TILES * TILE;
    int slice = blockIdx.x / across / down, first_k = slice * slice_k, mine = threadIdx.x / WARPGROUP;
    wait_for_inputs();

    Tile sums[COL_TILES] = {};
    walk(a, b, top, left, m, n, k, first_k, ceil_div(smaller(slice_k, k - first_k), TILE),
         [&](int j, const Left& rows, Shared& cols) { multiply<B_K_IN_ROW, TF32>(sums[j], rows, cols); });

    UNROLL for (int j = 0; j < COL_TILES; j++) {
        int row = top + mine * TILE, col = left + j * TILE;
        Window<Out> target = window(out, i64(slice) * slice_rows + row, col, m - row, n - col);
        if (bias) add(sums[j], Window<float>{bias + col, 0, TILE, n - col});
        if constexpr (ACCUMULATE) add(sums[j], target);
        store(target, sums[j]);
    }
}

LAUNCH(THREADS, STAGES * sizeof(Stage))
