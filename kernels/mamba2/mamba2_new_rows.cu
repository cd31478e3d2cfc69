// The reverse of mamba2_behind_pending.cu: of each sequence's `span` rows, the `length` that belong to new tokens.
#include "mamba2/pending.cuh"

extern "C" __global__ void __launch_bounds__(256)
mamba2_new_rows(Matrix<T> out, Matrix<T> all, Vector<int> positions, int length, int span, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    i64 sequence = int(row) / length;
    i64 from = sequence * span + pending_before(positions[sequence * length]) + int(row) % length;
    *reinterpret_cast<Packed<T, VEC>*>(out[row] + col) = load<VEC>(all[from] + col);
}

LAUNCH(256, 0)
