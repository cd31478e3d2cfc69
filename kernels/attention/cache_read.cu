// Fills `earlier` (see tiles.cuh) with the entries that each row remembers, and zeros for the rest of their first tile.
#include "attention/cache.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
cache_read(Matrix<T> earlier, Matrix<float> cache, Matrix<int> positions, int batch, int capacity, int room) {
    Slot slot(room);
    wait_for_inputs();
    if (slot.sequence >= batch) return;

    int past = remembered(positions[slot.sequence], capacity);
    if (slot.index >= ceil_div(past, 64) * 64) return;
    int back = slot.index < past ? past - slot.index : slot.index + 1;
    set_entry(earlier[(slot.sequence + 1) * room - back], slot.index < past ? slot.in(cache) : nullptr);
}

LAUNCH(THREADS, 0)
