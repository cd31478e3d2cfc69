// The main loop of a product on any GPU. Needs T, ALIGNED, A_K_IN_ROW, B_K_IN_ROW, ROW_TILES and COL_TILES.
// A block makes ROW_TILES x COL_TILES tiles, and each of its warpgroups one row of them.
#pragma once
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

// Walks `steps` tiles along K from first_k, and calls add(j, rows, cols) with the two tiles for this warpgroup's tile j.
template <class Add> inline void walk(Matrix<T> a, Matrix<T> b, int top, int left, int m, int n, int k, int first_k, int steps, Add add) {
    auto& stages = shared_memory<Stage[STAGES]>();
    int mine = threadIdx.x / WARPGROUP;
    pipeline<STAGES>(
        steps,
        [&](int step, int s) {
            UNROLL for (int i = 0; i < ROW_TILES; i++)
                load_async<THREADS>(stages[s].a[i], operand<A_K_IN_ROW>(a, top + i * TILE, m, first_k + step * TILE, k));
            UNROLL for (int j = 0; j < COL_TILES; j++)
                load_async<THREADS>(stages[s].b[j], operand<B_K_IN_ROW>(b, left + j * TILE, n, first_k + step * TILE, k));
        },
        [&](int, int s) {
            Left rows = load_left<!A_K_IN_ROW>(stages[s].a[mine]);
            UNROLL for (int j = 0; j < COL_TILES; j++) add(j, rows, stages[s].b[j]);
        });
}
