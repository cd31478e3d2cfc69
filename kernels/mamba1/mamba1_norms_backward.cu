// Turns the gradient of the norms' output into that of their input x, in place.
// `d_gains`, if present, gets each token's share of the gains' gradients.
#include "mamba1/norms.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
mamba1_norms_backward(Matrix<T> gradients, Matrix<float> d_gains, Matrix<float> inputs, Gains gains, int rank, int state, float eps) {
    Part part(gains, rank, state);
    T* d = gradients[blockIdx.x];
    const float* x = inputs[blockIdx.x];
    wait_for_inputs();

    auto d_unit = [&](int col) { return widen(d[col]) * part.gain(col); };
    float scale = part.scale(x, eps), along = part.mean([&](int col) { return d_unit(col) * x[col]; }) * scale * scale;
    part.each([&](int col) {
        if (d_gains) d_gains[blockIdx.x][col] = widen(d[col]) * x[col] * scale;
        d[col] = narrow<T>(fmaf(-along, x[col], d_unit(col)) * scale);
    });
}

LAUNCH(THREADS, 0)
