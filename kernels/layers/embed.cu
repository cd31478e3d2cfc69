// out[row] = table[tokens[row]], in f32. A thread takes VEC neighbours.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
embed(Matrix<float> out, Matrix<T> table, Vector<int> tokens, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs<true>();
    if (row >= rows) return;

    auto values = load<VEC>(table[tokens[row]] + col);
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++) result[i] = values[i];
    store(out[row] + col, result);
}

LAUNCH(256, 0)
