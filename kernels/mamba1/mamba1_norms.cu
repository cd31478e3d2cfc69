// out = each part of x over its root mean square, times its gains.
#include "mamba1/norms.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
mamba1_norms(Matrix<T> out, Matrix<float> x, Gains gains, int rank, int state, float eps) {
    Part part(gains, rank, state);
    wait_for_inputs();

    float scale = part.scale(x[blockIdx.x], eps);
    part.each([&](int col) { out[blockIdx.x][col] = narrow<T>(x[blockIdx.x][col] * scale * part.gain(col)); });
}

LAUNCH(THREADS, 0)
