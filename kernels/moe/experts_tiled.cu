// experts_wgmma.cu for any GPU, element type, shape and alignment, on the main loop of gemm/stages.cuh.
#include "gemm/stages.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
experts_tiled(Matrix<Out> out, Matrix<T> a, Matrix<T> b, Vector<int> expert_of_tile, Vector<int> starts, int part, int n, int k) {
    constexpr int HEIGHT = ROW_TILES * TILE;
    int across = ceil_div(n, COL_TILES * TILE), down = ceil_div(part, HEIGHT);
    int tile = blockIdx.x / across, left = blockIdx.x % across * COL_TILES * TILE;
    wait_for_inputs();

    // Either way, one expert's GEMM is an ordinary one on parts of the matrices.
    int top = 0, m = HEIGHT;
    if constexpr (A_K_IN_ROW) {
        if (expert_of_tile[tile] < 0) return;
        out.data = out[tile * HEIGHT], a.data = a[tile * HEIGHT], b.data = b[i64(expert_of_tile[tile]) * part];
    } else {
        int expert = tile / down, first = starts[expert];
        top = tile % down * HEIGHT, m = part, k = starts[expert + 1] - first;
        if (k == 0) return;
        out.data = out[i64(expert) * part], a.data = a[first], b.data = b[first];
    }

    Tile sums[COL_TILES] = {};
    walk(a, b, top, left, m, n, k, 0, ceil_div(k, TILE),
         [&](int j, const Left& rows, Shared& cols) { multiply<B_K_IN_ROW, TF32>(sums[j], rows, cols); });
    UNROLL for (int j = 0; j < COL_TILES; j++) {
        int row = top + threadIdx.x / WARPGROUP * TILE, col = left + j * TILE;
        Window<Out> target = window(out, row, col, m - row, n - col);
        if constexpr (!A_K_IN_ROW) add(sums[j], target);
        store(target, sums[j]);
    }
}

LAUNCH(THREADS, STAGES * sizeof(Stage))
