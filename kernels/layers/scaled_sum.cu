// out = scale * x + rest, where `rest` may be absent. A thread takes VEC neighbours.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
scaled_sum(Matrix<T> out, float scale, Matrix<T> x, Matrix<T> rest, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    auto values = load<VEC>(x[row] + col), others = load<VEC>(rest[row] + col, bool(rest));
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++) result[i] = fmaf(scale, values[i], others[i]);
    store(out[row] + col, result);
}

LAUNCH(256, 0)
