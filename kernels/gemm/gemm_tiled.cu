// out = a b (+ bias) (+ out), for any GPU, element type, shape and alignment.
// Constants: T, Out, TF32, ALIGNED, A_K_IN_ROW and B_K_IN_ROW (how each operand is stored), ACCUMULATE,
// and a block's share of out, ROW_TILES x COL_TILES tiles. Slice s of K writes rows from s * slice_rows.
#include "lib/tile.cuh"

constexpr int THREADS = ROW_TILES * WARPGROUP;

struct Stage {
    Shared a[ROW_TILES], b[COL_TILES];
};

constexpr int STAGES = smaller(4, smaller(SHARED_LIMIT, 99 * 1024) / sizeof(Stage));

template <bool K_IN_ROW> inline Window<T> operand(Matrix<T> matrix, int outer, int outer_size, int inner, int inner_size) {
    int outer_left = outer_size - outer, inner_left = inner_size - inner;
    if (outer_left <= 0) return window(matrix, 0, 0, 0, 0);
    return K_IN_ROW ? window(matrix, outer, inner, outer_left, inner_left) : window(matrix, inner, outer, inner_left, outer_left);
}

extern "C" __global__ void __launch_bounds__(THREADS)
gemm_tiled(Matrix<Out> out, Matrix<T> a, Matrix<T> b, Vector<float> bias, int m, int n, int k, int slice_k, int slice_rows) {
    auto& stages = shared_memory<Stage[STAGES]>();
    int across = ceil_div(n, COL_TILES * TILE), down = ceil_div(m, ROW_TILES * TILE);
    int left = blockIdx.x % across * COL_TILES * TILE, top = blockIdx.x / across % down * ROW_TILES * TILE;
    int slice = blockIdx.x / across / down, first_k = slice * slice_k, mine = threadIdx.x / WARPGROUP;
    wait_for_inputs();

    Tile sums[COL_TILES] = {};
    pipeline<STAGES>(
        ceil_div(smaller(slice_k, k - first_k), TILE),
        [&](int step, int s) {
            UNROLL for (int i = 0; i < ROW_TILES; i++)
                load_async<THREADS>(stages[s].a[i], operand<A_K_IN_ROW>(a, top + i * TILE, m, first_k + step * TILE, k));
            UNROLL for (int j = 0; j < COL_TILES; j++)
                load_async<THREADS>(stages[s].b[j], operand<B_K_IN_ROW>(b, left + j * TILE, n, first_k + step * TILE, k));
        },
        [&](int, int s) {
            Left rows = load_left<!A_K_IN_ROW>(stages[s].a[mine]);
            UNROLL for (int j = 0; j < COL_TILES; j++) multiply<B_K_IN_ROW, TF32>(sums[j], rows, stages[s].b[j]);
        });

    UNROLL for (int j = 0; j < COL_TILES; j++) {
        int row = top + mine * TILE, col = left + j * TILE;
        Window<Out> target = window(out, i64(slice) * slice_rows + row, col, m - row, n - col);
        if (bias) add(sums[j], Window<float>{bias + col, 0, TILE, n - col});
        if constexpr (ACCUMULATE) add(sums[j], target);
        store(target, sums[j]);
    }
}

LAUNCH(THREADS, STAGES * sizeof(Stage))
