// Turns the gradient of the norms' output into that of their input x, in place.
#include "mamba1/norms.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
mamba1_norms_backward(Matrix<T> gradients, Matrix<float> inputs, int rank, int state, float eps) {
    Part part(rank, state);
    T* d = gradients[blockIdx.x];
    const float* x = inputs[blockIdx.x];
    wait_for_inputs();

    float scale = part.scale(x, eps), along = part.mean_product(d, x) * scale * scale;
    part.each([&](int col) { d[col] = narrow<T>(fmaf(-along, x[col], widen(d[col])) * scale); });
}

LAUNCH(THREADS, 0)
