// dots[row, j] = the sum over e < width of a[row, j width + e] b[row, j step + e].
// LANES threads, which are part of a warp or the whole block, share each sum.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
row_dots(Matrix<float> dots, Matrix<float> a, Matrix<T> b, int rows, int count, int width, int step) {
    auto [dot, lane] = vector_of_thread<1>(LANES);
    i64 row = dot / count;
    int j = dot % count, end = row < rows ? width : 0;
    wait_for_inputs();

    float sum = 0.f;
    _Pragma("unroll 4") for (int e = lane * VEC; e < end; e += LANES * VEC) {
        auto left = load<VEC>(a[row] + j * width + e);
        auto right = load<VEC>(b[row] + j * step + e);
        UNROLL for (int i = 0; i < VEC; i++) sum = fmaf(left[i], right[i], sum);
    }
    if constexpr (LANES > 32) sum = block_sum<LANES>(sum);
    else sum = warp_sum<LANES>(sum);
    if (row < rows && lane == 0) dots[row][j] = sum;
}

LAUNCH(256, 0)
