// Takes the new tokens' rows back out of the `span` rows of mamba3_behind_pending. A thread takes VEC neighbours.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
mamba3_new_rows(Matrix<T> out, Matrix<T> every, Vector<int> positions, Vector<int> every_position, int length, int span,
                int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    i64 sequence = int(row) / length;
    int pending = positions[sequence * length] - every_position[sequence * span];
    *reinterpret_cast<Packed<T, VEC>*>(out[row] + col) = load<VEC>(every[sequence * span + pending + int(row) % length] + col);
}

LAUNCH(256, 0)
