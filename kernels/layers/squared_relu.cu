// out = relu(x)^2 or, given `d_out`, the gradient of x. A NaN stays one. A thread takes VEC neighbours.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256) squared_relu(Matrix<T> out, Matrix<T> x, Matrix<T> d_out, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    auto values = load<VEC>(x[row] + col), d = load<VEC>(d_out[row] + col, bool(d_out));
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++) result[i] = values[i] < 0.f ? 0.f : values[i] * (d_out ? 2.f * d[i] : values[i]);
    store(out[row] + col, result);
}

LAUNCH(256, 0)
