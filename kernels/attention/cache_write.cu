// final = initial, with the entries of each row's last document written at their positions.
// `initial` may be absent, or the same tensor as `final`, and then no other entry is touched.
#include "attention/cache.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
cache_write(Matrix<float> final, Matrix<float> initial, Matrix<T> kv, Matrix<int> positions, int batch, int length,
            int capacity) {
    Slot slot(capacity);
    wait_for_inputs();
    if (slot.sequence >= batch) return;

    int writer = slot.writer(positions[slot.sequence], length);
    if (writer >= 0) set_entry(slot.in(final), kv[slot.sequence * length + writer]);
    else if (final.data != initial.data) set_entry(slot.in(final), initial ? slot.in(initial) : nullptr);
}

LAUNCH(THREADS, 0)
