// out = y * silu(z). A thread takes VEC neighbours.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256) gate(Matrix<T> out, Matrix<T> y, Matrix<T> z, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    auto values = load<VEC>(y[row] + col), gates = load<VEC>(z[row] + col);
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++) result[i] = values[i] * silu(gates[i]);
    store(out[row] + col, result);
}

LAUNCH(256, 0)
