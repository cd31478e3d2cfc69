// Writes each token's keys and values to its place in the KV cache. A thread takes VEC neighbours.
#include "attention/attention.cuh"

extern "C" __global__ void __launch_bounds__(256)
kv_append(Matrix<T> pool, Matrix<T> kv, Vector<int> page_table, Vector<int> positions, int length, int table_width, int rows,
          int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    int position = row < rows ? positions[row] : -1;
    if (position < 0) return;

    i64 page = page_table[row / length * table_width + position / PAGE];
    *reinterpret_cast<Packed<T, VEC>*>(pool[page * PAGE + position % PAGE] + col) = load<VEC>(kv[row] + col);
}

LAUNCH(256, 0)
