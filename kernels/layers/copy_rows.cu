// out = from, in T. A vector, whose stride is zero, fills every row. A thread takes VEC neighbours.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256) copy_rows(Matrix<T> out, Matrix<float> from, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++) result[i] = from[row][col + i];
    store(out[row] + col, result);
}

LAUNCH(256, 0)
