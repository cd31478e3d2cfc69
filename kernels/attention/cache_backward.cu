// The backward pass of cache_write and cache_read. A slot's gradient goes to the token that wrote it, or else to the
// initial cache, which also gets the gradients of the entries that were read. Only `d_kv` is never absent.
#include "attention/cache.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
cache_backward(Matrix<T> d_kv, Matrix<float> d_initial, Matrix<float> d_final, Matrix<T> d_earlier, Matrix<int> positions,
               int batch, int length, int capacity, int room) {
    Slot slot(capacity);
    wait_for_inputs();
    if (slot.sequence >= batch) return;

    int writer = slot.writer(positions[slot.sequence], length);
    if (d_final && writer >= 0) {
        T* d_entry = d_kv[slot.sequence * length + writer];
        set_entry(d_entry, d_entry, slot.in(d_final));
    }
    if (d_initial) {
        int back = remembered(positions[slot.sequence], capacity) - slot.index;
        const T* d_read = d_earlier && back > 0 ? d_earlier[(slot.sequence + 1) * room - back] : nullptr;
        set_entry(slot.in(d_initial), d_read, d_final && writer < 0 ? slot.in(d_final) : nullptr);
    }
}

LAUNCH(THREADS, 0)
