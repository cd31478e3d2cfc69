// out = x with each document's tokens in reverse order, plus `plus`, which may be absent. A thread takes VEC neighbours.
#include "lib/common.cuh"

// The token that is as far from the end of t's document as t is from its start.
inline int opposite(const int* positions, int t, int length) {
    if (positions[t] < 0) return t;
    int start = t - positions[t], last = t, beyond = length;
    for (int probe = length - 1; probe > last; probe = (last + beyond) / 2) {  // one round, if the row is one document
        if (probe - positions[probe] == start) last = probe;
        else beyond = probe;
    }
    return larger(start, 0) + last - t;
}

extern "C" __global__ void __launch_bounds__(256)
reverse(Matrix<T> out, Matrix<T> x, Matrix<T> plus, Vector<int> positions, int length, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    int t = int(row) % length;
    auto turned = load<VEC>(x[row - t + opposite(positions + (row - t), t, length)] + col);
    auto added = load<VEC>(plus[row] + col, bool(plus));
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++) result[i] = turned[i] + added[i];
    store(out[row] + col, result);
}

LAUNCH(256, 0)
