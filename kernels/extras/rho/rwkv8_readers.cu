// r, as readers.cuh defines it.
#include "extras/rho/readers.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) rwkv8_readers(Matrix<T> r, Matrix<T> q, Matrix<float> norms, int tokens) {
    Reader reader;
    i64 t = reader.token;
    wait_for_inputs();
    if (t >= tokens) return;

    float scale = reader.scale(q);
    reader.each([&](int col) { r[t][col] = narrow<T>(widen(q[t][col]) * scale / (norms[t][col] + EPSILON)); });
}

LAUNCH(THREADS, 0)
