// out = a b (+ bias) (+ out) in exact f32, for large matrices whose rows are whole, aligned quads.
// Constants and slices as in gemm_tiled.cu, and the same bits: one fused multiply-add at a time, K ascending.
// panels.cuh says which thread owns what.
#include "gemm/panels.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2)
gemm_f32(Matrix<float> out, Matrix<float> a, Matrix<float> b, Vector<float> bias, int m, int n, int k, int slice_k,
         int slice_rows) {
    wait_for_inputs();
    int across = ceil_div(n, SIDE), down = ceil_div(m, SIDE), slice = blockIdx.x / across / down;
    int left = blockIdx.x % across * SIDE, top = blockIdx.x / across % down * SIDE;
    int row = square_row(warp_id(), lane_id()), col = square_col(warp_id(), lane_id());
    int k_left = smaller(slice_k, k - slice * slice_k);
    float sums[8][8] = {};
    multiply(sums, a, b, top, left, m, n, slice * slice_k, k_left);

    UNROLL for (int square = 0; square < 16; square++) {
        int i = square / 2, half = square % 2, out_row = top + row + i / 4 * 16 + i % 4, out_col = left + col + 32 * half;
        if (out_row >= m || out_col >= n) continue;
        float *target = out[slice * slice_rows + out_row] + out_col, result[4];
        Quad shift = quad_at(bias + out_col, bool(bias)), before = quad_at(target, ACCUMULATE);
        UNROLL for (int j = 0; j < 4; j++) result[j] = sums[i][4 * half + j] + shift[j] + before[j];
        store(target, result);
    }
}

LAUNCH(THREADS, sizeof(Panel[2][2]))
