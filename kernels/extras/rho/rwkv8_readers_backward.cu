// Back through readers.cuh, in place: `dr` becomes the gradient of n, and `dq` gains what reaches q through a.
#include "extras/rho/readers.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
rwkv8_readers_backward(Matrix<float> dr, Matrix<float> dq, Matrix<T> q, Matrix<float> norms, int tokens) {
    Reader reader;
    i64 t = reader.token;
    wait_for_inputs();
    if (t >= tokens) return;

    float scale = reader.scale(q);
    auto a = [&](int col) { return widen(q[t][col]) * scale; };
    auto over_norm = [&](float x, int col) { return x / (norms[t][col] + EPSILON); };
    float mean = reader.sum([&](int col) { return over_norm(dr[t][col], col) * a(col); });
    reader.each([&](int col) {
        float da = over_norm(dr[t][col], col), d_norm = -da * over_norm(a(col), col);
        dq[t][col] += (da - mean) * scale;
        dr[t][col] = d_norm;
    });
}

LAUNCH(THREADS, 0)
