// The gradients of y * silu(z). A thread takes VEC neighbours.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
gate_backward(Matrix<T> dy, Matrix<T> dz, Matrix<T> d_out, Matrix<T> y, Matrix<T> z, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    auto values = load<VEC>(y[row] + col), gates = load<VEC>(z[row] + col), d = load<VEC>(d_out[row] + col);
    float d_values[VEC], d_gates[VEC];
    UNROLL for (int i = 0; i < VEC; i++) {
        d_values[i] = d[i] * silu(gates[i]);
        d_gates[i] = d[i] * values[i] * silu_slope(gates[i]);
    }
    store(dy[row] + col, d_values);
    store(dz[row] + col, d_gates);
}

LAUNCH(256, 0)
