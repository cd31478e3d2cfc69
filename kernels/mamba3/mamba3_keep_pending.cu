// Copies the tokens that have not entered the state to the pending ones. A block takes one token.
#include "mamba3/pending.cuh"

extern "C" __global__ void __launch_bounds__(256)
mamba3_keep_pending(Matrix<float> all_pending, Matrix<T> inputs, Matrix<T> normed, Matrix<float> rates, Matrix<int> positions,
                    int length, Vector<int> slots) {
    int sequence = blockIdx.x / SPAN, j = blockIdx.x % SPAN;
    float* pending = all_pending[slot_of(slots, sequence)];
    wait_for_inputs();

    int tokens = unpadded(positions[sequence], length), first = settled(positions[sequence], length);
    for (int head = threadIdx.x; j == 0 && tokens > 0 && head < HEADS; head += 256)
        pending[STATUS_AT + head] = first < tokens ? SOME_PENDING : NONE_PENDING, pending[COUNTS_AT + head] = 0.f;
    if (first + j >= tokens) return;

    i64 token = i64(sequence) * length + first + j;
    float* row = pending + j * PENDING_WIDTH;
    _Pragma("unroll 8") for (int i = threadIdx.x; i < RAW_WIDTH; i += 256) row[i] = widen(inputs[token][X_AT + i]);
    for (int i = threadIdx.x; i < KEYS * STATE; i += 256)
        row[NORMED_AT + i] = widen(normed[token * ROWS + i / (GROUPS * STATE)][i % (GROUPS * STATE)]);
    for (int i = threadIdx.x; i < ANGLES; i += 256) row[RATES_AT + i] = rates[token][i];
}

LAUNCH(256, 0)
