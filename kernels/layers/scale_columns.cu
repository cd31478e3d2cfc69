// x *= factors, in place, with a factor for each column. A thread takes VEC neighbours.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256) scale_columns(Matrix<T> x, Vector<float> factors, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    auto values = load<VEC>(x[row] + col);
    auto own = load<VEC>(factors + col);
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++) result[i] = values[i] * own[i];
    store(x[row] + col, result);
}

LAUNCH(256, 0)
