// Records the last token of one sequence and head, with its keys as mamba3_scan rounds them.
// mamba3_phases has recorded its rotations. A sequence that is all padding keeps the record that it had.
// Either state may be absent. With PENDING, it is the last of the settled tokens.
#include "mamba3/key.cuh"
#include "mamba3/pending.cuh"

extern "C" __global__ void __launch_bounds__(32)
mamba3_last(Matrix<float> final, Matrix<float> initial, Matrix<T> inputs, Matrix<T> normed, Matrix<Turn> table,
            Vector<Steps> steps, Vector<float> b_bias, Matrix<int> positions, int length, Vector<int> slots) {
    int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS, slot = slot_of(slots, sequence);
    Last* last = last_of(final, slot, head);
    wait_for_inputs();
    if (!last) return;

    int t = (PENDING ? settled(positions[sequence], length) : unpadded(positions[sequence], length)) - 1;
    if (t < 0) return copy_last(last, last_of(initial, slot, head));
    i64 token = i64(sequence) * length + t, chunk = i64(sequence) * ceil_div(length, SPAN) + t / SPAN;
    Pair turn[TURNING];
    load_turns(turn, table[token] + head * TURN_WIDTH);
    repeat<RANK>([&](int r) {
        Key bias = Key::from_stored(b_bias + (head * RANK + r) * STATE);
        Key key = (Key::from(normed_row(normed, token, r, head, false)) + bias).rotated(turn);
        Key::make([&](int i) { return Pair{widen(narrow<T>(key[i].re)), widen(narrow<T>(key[i].im))}; }).to_state(last->key[r]);
    });
    for (int p = threadIdx.x; p < HEAD_DIM; p += 32) last->x[p] = widen(inputs[token][X_AT + head * HEAD_DIM + p]);
    if (threadIdx.x == 0) last->own = steps[chunk * HEADS + head].own[t % SPAN * ROWS];
}

LAUNCH(32, 0)
