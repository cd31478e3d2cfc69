// Puts each sequence's pending tokens ahead of its `length` new ones, in `span` rows that end in padding.
// A block takes one row. `positions` has at least one column, even if `length` is 0.
#include "mamba3/pending.cuh"

extern "C" __global__ void __launch_bounds__(256)
mamba3_behind_pending(Matrix<T> out, Vector<int> out_positions, Matrix<T> inputs, Matrix<float> all_pending,
                      Matrix<int> positions, Vector<int> slots, int length, int span) {
    int sequence = blockIdx.x / span, j = blockIdx.x % span;
    const float* pending = all_pending[slot_of(slots, sequence)];
    wait_for_inputs();

    int first = positions[sequence][0], t = j - pending_before(first, pending[STATUS_AT]);
    if (threadIdx.x == 0) out_positions[blockIdx.x] = t < 0 ? first + t : t < length ? positions[sequence][t] : -1;
    for (int col = threadIdx.x * VEC; col < X_AT + RAW_WIDTH; col += 256 * VEC) {
        auto token = load<VEC>(inputs[i64(sequence) * length + t] + col, t >= 0 && t < length);
        float result[VEC];
        UNROLL for (int i = 0; i < VEC; i++)
            result[i] = t < 0 && col + i >= X_AT ? pending[j * PENDING_WIDTH + col + i - X_AT] : token[i];
        store(out[blockIdx.x] + col, result);
    }
}

LAUNCH(256, 0)
