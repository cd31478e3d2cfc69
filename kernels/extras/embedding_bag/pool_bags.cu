// out[bag] = the sum, the mean or the maximum of the bag's live rows, taken in order. A thread takes one bag.
// `winners`, if present, gets the row that each maximum comes from. Further constants: Id, Offset, MEAN, MAX.
#include "extras/embedding_bag/bags.cuh"
#include "extras/embedding_bag/rows.cuh"

extern "C" __global__ void __launch_bounds__(256, 2)
pool_bags(Matrix<T> out, Matrix<int> winners, Matrix<T> table, Vector<Id> indices, Vector<Offset> offsets, int count, int rows,
          int padding, int bags, int width) {
    Cell own = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (own.row >= bags) return;

    int bag = own.row, live = 0;
    Wide pooled[VEC] = {};
    Packed<int, VEC> winner;
    UNROLL for (int i = 0; i < VEC; i++) winner.items[i] = -1;
    walk<8>(
        start_of(bag, offsets, bags, count), start_of(bag + 1, offsets, bags, count),
        [&](int place) { return row_of(indices[place], rows, padding); },
        [&](int row) { return load<VEC>(table[row] + own.col, row < rows); },
        [&](int, int row, const Packed<T, VEC>& values) {
            UNROLL for (int i = 0; i < VEC; i++) {
                Wide value = item(values, i);
                if (!MAX) pooled[i] += value;
                else if (row < rows && (live == 0 || value > pooled[i])) pooled[i] = value, winner.items[i] = row;
            }
            live += row < rows;
        });
    UNROLL for (int i = 0; i < VEC; i++) pooled[i] = MEAN ? pooled[i] / Wide(larger(live, 1)) : pooled[i];
    put(out[bag] + own.col, pooled);
    if (MAX && winners) put(winners[bag] + own.col, winner);
}

LAUNCH(256, 0)
