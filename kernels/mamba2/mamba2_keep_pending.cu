// Copies the tokens of each sequence's last chunk, if it is not full, to the pending tokens. A block takes one token.
// A sequence has `span` rows of x and b, which start at a multiple of 64 tokens.
#include "mamba2/pending.cuh"

extern "C" __global__ void __launch_bounds__(256)
mamba2_keep_pending(Matrix<float> all_pending, Matrix<T> x, Matrix<T> b, Vector<Decays> decays, Matrix<int> positions,
                    Vector<int> slots, int length, int span) {
    int sequence = blockIdx.x / CHUNK, j = blockIdx.x % CHUNK;
    float* pending = all_pending[slot_of(slots, sequence)];
    wait_for_inputs();
    for (int i = threadIdx.x; j == 0 && i < TAGS; i += 256) pending[TAGS_AT + i] = 0.f;
    int end = pending_before(positions[sequence][0]) + unpadded(positions[sequence], length);
    if (j >= end % CHUNK) return;

    i64 row = i64(sequence) * span + end / CHUNK * CHUNK + j, chunk = i64(sequence) * ceil_div(span, CHUNK) + end / CHUNK;
    float* token = pending + j * PENDING_WIDTH;
    for (int i = threadIdx.x; i < PENDING_B; i += 256) token[i] = widen(x[row][i]);
    for (int i = threadIdx.x; i < GROUPS * STATE; i += 256) token[PENDING_B + i] = widen(b[row][i]);
    for (int i = threadIdx.x; i < HEADS; i += 256) token[PENDING_DT + i] = decays[chunk * HEADS + i].weight[j];
}

LAUNCH(256, 0)
