// final = initial, with the keys and values of each row's last document written at their positions.
// `initial` may be absent, or the same tensor as `final`, and then no other token is touched.
#include "attention/carry.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
carry_write(Matrix<float> final, Matrix<float> initial, Matrix<T> kv, Matrix<int> positions, int batch, int length,
            int capacity) {
    Token token(capacity);
    wait_for_inputs();
    if (token.sequence >= batch) return;

    int writer = token.writer(positions[token.sequence], length);
    if (writer >= 0) set_kv(token.in(final), kv[token.sequence * length + writer]);
    else if (final.data != initial.data) set_kv(token.in(final), initial ? token.in(initial) : nullptr);
}

LAUNCH(THREADS, 0)
