// The way back through a product's epilogue: dz = d_out slope(z), and d_c = beta dz. Any result may be absent.
// A thread takes one column of a stripe of STRIPE rows, and leaves its sum of dz in that stripe's row of `sums`.
#include "gemm/matmul/activations.cuh"
#include "gemm/matmul/values.cuh"

struct Scale {
    Real value;
};

extern "C" __global__ void __launch_bounds__(256)
matmul_epilogue_backward(Matrix<T> dz, Matrix<Out> d_c, Matrix<Real> sums, Matrix<Out> d_out, Matrix<Real> z, Scale beta, int rows, int cols) {
    auto [stripe, col] = vector_of_thread<1>(cols);
    wait_for_inputs();
    if (stripe * STRIPE >= rows) return;

    Real sum = 0;
    for (i64 top = stripe * STRIPE; top < (stripe + 1) * STRIPE && top < rows; top += 8) {
        Real values[8] = {};
        UNROLL for (int i = 0; i < 8; i++)
            if (top + i < rows) values[i] = value_of(d_out[top + i][col]) * slope(ACTIVATION ? z[top + i][col] : 0);
        UNROLL for (int i = 0; i < 8; i++) {
            sum += values[i];
            if (dz && top + i < rows) dz[top + i][col] = round_pair<T>(values[i], values[i])[0];
            if (d_c && top + i < rows) d_c[top + i][col] = round_pair<Out>(beta.value * values[i], Real(0))[0];
        }
    }
    if (sums) sums[stripe][col] = sum;
}

LAUNCH(256, 0)
