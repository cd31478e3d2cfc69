// Bags of one, which need no arithmetic: out[i] = table[indices[i]], or zeros. A thread takes SHARE neighbouring indices.
#include "extras/embedding_bag/bags.cuh"
#include "extras/embedding_bag/rows.cuh"

extern "C" __global__ void __launch_bounds__(256)
lookup(Matrix<T> out, Matrix<T> table, Vector<Id> indices, int count, int rows, int padding, int shares, int width) {
    Cell own = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (own.row >= shares) return;

    int first = int(own.row) * SHARE;
    walk<SHARE>(
        first, smaller(first + SHARE, count),
        [&](int place) { return row_of(indices[place], rows, padding); },
        [&](int row) { return load<VEC>(table[row] + own.col, row < rows); },
        [&](int place, int, const Packed<T, VEC>& values) {
            if constexpr (sizeof values == 16) store_once(out[place] + own.col, reinterpret_cast<const u32*>(&values));
            else put(out[place] + own.col, values);
        });
}

LAUNCH(256, 0)
