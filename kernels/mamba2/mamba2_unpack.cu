// The reverse of mamba2_pack.cu.
#include "mamba2/pending_tiles.cuh"

extern "C" __global__ void __launch_bounds__(WARPGROUP)
mamba2_unpack(Matrix<float> saved_states, Matrix<float> saved_tokens, Matrix<float> states, Matrix<float> all_pending) {
    int slot = blockIdx.x / (STRIPS + KEY_TILES), strip = blockIdx.x % (STRIPS + KEY_TILES), tile = strip - STRIPS;
    int head = strip / HEAD_STRIPS, group = tile / STATE_TILES, n = tile % STATE_TILES;
    PendingTokens pending{all_pending[slot]};
    Matrix<float> tokens{saved_tokens[slot], SAVED_WIDTH};
    wait_for_inputs();

    if (tile >= 0) {
        Left keys = pending.read_keys(group, n, CHUNK);
        return each([&](Place at) {
            if (at.col < tile_width(n)) tokens[at.row][SAVED_B + group * STATE + n * TILE + at.col] = keys[at];
        });
    }
    Left inputs = pending.read_inputs(strip, CHUNK);
    each([&](Place at) {
        if (at.row < strip_width(strip)) tokens[at.col][first_channel(strip) + at.row] = inputs[at];
    });
    if (strip % HEAD_STRIPS == 0 && threadIdx.x < CHUNK) tokens[threadIdx.x][SAVED_DT + head] = pending.dt(head)[threadIdx.x];
    for (n = 0; n < STATE_TILES; n++) store_carried<false>(saved_states, slot, strip, n, load_carried<true>(states, slot, strip, n));
}

LAUNCH(WARPGROUP, 0)
