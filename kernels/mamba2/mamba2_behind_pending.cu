// Puts each sequence's pending tokens ahead of its `length` new ones, in `span` rows that end in zeros.
// Their values start at column `first` of the pending tokens; without one they are zeros too.
#include "mamba2/pending.cuh"

extern "C" __global__ void __launch_bounds__(256)
mamba2_behind_pending(Matrix<T> out, Matrix<T> fresh, Matrix<float> all_pending, Vector<int> positions, Vector<int> slots, int first,
              int length, int span, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    i64 sequence = int(row) / span;
    int j = int(row) % span, t = j - pending_before(positions[sequence * length]);
    auto token = load<VEC>(fresh[sequence * length + t] + col, t >= 0 && t < length);
    const float* pending = all_pending[slot_of(slots, sequence)] + j * PENDING_WIDTH;
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++)
        result[i] = t < 0 && all_pending ? pending[first + col + i] : token[i];
    store(out[row] + col, result);
}

LAUNCH(256, 0)
