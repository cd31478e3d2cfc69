// Puts the PARTS of x side by side, each filled up with zeros to `width`. A thread takes eight values of an aligned row.
#include "gemm/sparse/record.cuh"

extern "C" __global__ void __launch_bounds__(256) sparse_split(Matrix<T> parts, Matrix<Out> x, int m, int k, int width) {
    auto [row, col] = vector_of_thread<8>(width);
    wait_for_inputs();
    if (row >= m) return;

    Packed<Out, 8> values = load<8>(x[row] + col, col < k);
    float rest[8], leading[8];
    UNROLL for (int i = 0; i < 8; i++) rest[i] = values[i];
    UNROLL for (int part = 0; part < PARTS; part++) {
        UNROLL for (int i = 0; i < 8; i++) leading[i] = next_part(rest[i]);
        store(parts[row] + part * width + col, leading);
    }
}

LAUNCH(256, 0)
