// out = x * y + plus where `where` is positive, and else 0. All but x may be absent. A thread takes VEC neighbours.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
masked_product(Matrix<T> out, Matrix<T> x, Matrix<T> y, Matrix<T> plus, Matrix<T> where, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    auto left = load<VEC>(x[row] + col), right = load<VEC>(y[row] + col, bool(y));
    auto added = load<VEC>(plus[row] + col, bool(plus)), open = load<VEC>(where[row] + col, bool(where));
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++) result[i] = !where || open[i] > 0.f ? fmaf(left[i], y ? right[i] : 1.f, added[i]) : 0.f;
    store(out[row] + col, result);
}

LAUNCH(256, 0)
