// out[row][col] = x[row][columns[col]], or zero where that is -1.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
gather_columns(Matrix<T> out, Matrix<T> x, Vector<int> columns, int rows, int width) {
    auto [row, col] = vector_of_thread<1>(width);
    int source = columns[col];
    wait_for_inputs();
    if (row < rows) out[row][col] = source < 0 ? T{} : x[row][source];
}

LAUNCH(256, 0)
