// out = x * its row's factor, rounded to T.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
scale_rows(Matrix<T> out, Matrix<float> x, Vector<float> factors, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    auto loaded = load<VEC>(x[row] + col);
    float values[VEC];
    UNROLL for (int i = 0; i < VEC; i++) values[i] = loaded[i] * factors[row];
    store(out[row] + col, values);
}

LAUNCH(256, 0)
