// The backward pass of carry_write and carry_read. A place's gradient goes to the token that wrote it, or else to the
// initial cache, which also gets the gradients of the keys and values that were read. Only `d_kv` is never absent.
#include "attention/carry.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
carry_backward(Matrix<T> d_kv, Matrix<float> d_initial, Matrix<float> d_final, Matrix<T> d_earlier, Matrix<int> positions,
               int batch, int length, int capacity, int room) {
    Token token(capacity);
    wait_for_inputs();
    if (token.sequence >= batch) return;

    int writer = token.writer(positions[token.sequence], length);
    if (d_final && writer >= 0) {
        T* d_token = d_kv[token.sequence * length + writer];
        set_kv(d_token, d_token, token.in(d_final));
    }
    if (d_initial) {
        int back = remembered(positions[token.sequence], capacity) - token.index;
        const T* d_read = d_earlier && back > 0 ? d_earlier[(token.sequence + 1) * room - back] : nullptr;
        set_kv(token.in(d_initial), d_read, d_final && writer < 0 ? token.in(d_final) : nullptr);
    }
}

LAUNCH(THREADS, 0)
