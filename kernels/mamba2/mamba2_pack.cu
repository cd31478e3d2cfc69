// Fills slots from states as they are saved. Without `saved_tokens`, those that are pending count for nothing.
// A block takes a strip or a tile of b.
#include "mamba2/pending_tiles.cuh"

extern "C" __global__ void __launch_bounds__(WARPGROUP)
mamba2_pack(Matrix<float> states, Matrix<float> all_pending, Matrix<float> saved_states, Matrix<float> saved_tokens) {
    int slot = blockIdx.x / (STRIPS + KEY_TILES), strip = blockIdx.x % (STRIPS + KEY_TILES), tile = strip - STRIPS;
    int count = saved_tokens ? CHUNK : 0, head = strip / HEAD_STRIPS, token = threadIdx.x;
    PendingTokens pending{all_pending[slot]};
    Matrix<float> x{saved_tokens[slot], SAVED_WIDTH}, b{saved_tokens[slot] + SAVED_B, SAVED_WIDTH};
    wait_for_inputs();

    if (tile >= 0) return pending.write_keys(tile / STATE_TILES, tile % STATE_TILES, b, count);
    pending.write_inputs(strip, x, count);
    if (strip % HEAD_STRIPS == 0 && token < CHUNK) pending.dt(head)[token] = token < count ? x[token][SAVED_DT + head] : 0.f;
    for (int n = 0; n < STATE_TILES; n++) store_carried<true>(states, slot, strip, n, load_carried<false>(saved_states, slot, strip, n));
}

LAUNCH(WARPGROUP, 0)
