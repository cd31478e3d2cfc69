// Copies the tokens of each sequence's last chunk, if it is not full, to the pending tokens. A block takes a tile of x
// or of b. A sequence has `span` rows of each, which start at a multiple of 64 tokens.
#include "mamba2/pending_tiles.cuh"

extern "C" __global__ void __launch_bounds__(WARPGROUP)
mamba2_keep_pending(Matrix<float> all_pending, Matrix<T> x, Matrix<T> b, Vector<Decays> decays, Matrix<int> positions,
                    Vector<int> slots, int length, int span) {
    int sequence = blockIdx.x / (STRIPS + KEY_TILES), strip = blockIdx.x % (STRIPS + KEY_TILES), tile = strip - STRIPS;
    PendingTokens pending{all_pending[slot_of(slots, sequence)]};
    wait_for_inputs();
    int end = pending_before(positions[sequence][0]) + unpadded(positions[sequence], length), count = end % CHUNK;
    if (count == 0) return;

    i64 row = i64(sequence) * span + end - count, chunk = i64(sequence) * ceil_div(span, CHUNK) + end / CHUNK;
    if (tile >= 0) return pending.write_keys(tile / STATE_TILES, tile % STATE_TILES, Matrix<T>{b[row], b.stride}, count);
    pending.write_inputs(strip, Matrix<T>{x[row], x.stride}, count);
    int head = strip / HEAD_STRIPS, token = threadIdx.x;
    if (strip % HEAD_STRIPS == 0 && token < CHUNK) pending.dt(head)[token] = decays[chunk * HEADS + head].weight[token];
}

LAUNCH(WARPGROUP, 0)
