// Puts each sequence's pending tokens ahead of its `length` new ones, in `span` rows that end in zeros.
// The matrix is x, or b if `is_keys`. Without `all_pending`, the pending tokens are zeros too.
#include "mamba2/pending_tiles.cuh"

extern "C" __global__ void __launch_bounds__(256)
mamba2_behind_pending(Matrix<T> out, Matrix<T> fresh, Matrix<float> all_pending, Vector<int> positions, Vector<int> slots, int is_keys,
              int length, int span, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    i64 sequence = int(row) / span;
    int j = int(row) % span, t = j - pending_before(positions[sequence * length]);
    auto token = load<VEC>(fresh[sequence * length + t] + col, t >= 0 && t < length);
    PendingTokens pending{all_pending[slot_of(slots, sequence)]};
    auto earlier = [&](int column) {
        int strip = column / HEAD_DIM * HEAD_STRIPS + column % HEAD_DIM / TILE;
        return widen(is_keys ? pending.key(j, column / STATE, column % STATE) : pending.input(j, strip, column % HEAD_DIM % TILE));
    };
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++) result[i] = t < 0 && all_pending ? earlier(col + i) : token[i];
    store(out[row] + col, result);
}

LAUNCH(256, 0)
