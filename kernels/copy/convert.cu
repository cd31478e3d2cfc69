// Fills a matrix from an array (sequences, length, width) of type In, with any strides. A thread takes VEC neighbours.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
convert(Matrix<T> out, Matrix<In> sequences, int length, int token_stride, int column_stride, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    const In* token = sequences[int(row) / length] + i64(int(row) % length) * token_stride;
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++) result[i] = widen(token[i64(col + i) * column_stride]);
    store(out[row] + col, result);
}

LAUNCH(256, 0)
