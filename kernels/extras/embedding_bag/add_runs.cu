// d_table[row] += the sums of a long row's runs, in order. A thread takes the row that starts in one stretch, if any.
#include "extras/embedding_bag/rows.cuh"
#include "extras/embedding_bag/runs.cuh"

extern "C" __global__ void __launch_bounds__(256, 2)
add_runs(Matrix<T> d_table, Matrix<Wide> slots, Vector<Entry> entries, Vector<int> run_counts, int stretches, int width) {
    Cell own = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (own.row >= stretches || run_counts[own.row] == 0) return;

    T* target = d_table[entries[own.row * RUN + RUN - 1].row] + own.col;
    Packed<T, VEC> before = load<VEC>(target);
    Wide sum[VEC] = {};
    walk<128 / sizeof(Wide)>(
        0, run_counts[own.row],
        [&](int run) { return slot_of(own.row, run); },
        [&](int slot) { return load<VEC>(slots[slot] + own.col); },
        [&](int, int, const Packed<Wide, VEC>& run) { UNROLL for (int i = 0; i < VEC; i++) sum[i] += item(run, i); });
    UNROLL for (int i = 0; i < VEC; i++) sum[i] += item(before, i);
    put(target, sum);
}

LAUNCH(256, 0)
