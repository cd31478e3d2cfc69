// Walks a sequence backwards, with one tile of the state's gradient in registers:
//
//     d_states[chunk] = dS;    dS = across dS + (dy * from_start)^T c
//
// `d_initial` and `d_final` may be absent.
#include "ssd/ssd.cuh"

struct SharedStorage {
    Shared dy[STAGES], c[STAGES];
    Decays decays[STAGES];
};

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 && ALIGNED && STATE % TILE + HEAD_DIM % TILE == 0 ? 6 : 2)
ssd_state_gradients(Vector<T> d_states, Matrix<float> d_initial, Matrix<float> d_final, Matrix<T> dy, Matrix<T> c,
                    Vector<Decays> all_decays, int length) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int tile = blockIdx.x % STATE_TILES, strip = blockIdx.x / STATE_TILES % STRIPS, sequence = blockIdx.x / STATE_TILES / STRIPS;
    int chunks = ceil_div(length, CHUNK);
    wait_for_inputs();

    Tile d_state = {};
    if (d_final) add(d_state, carried(d_final, sequence, strip, tile));
    pipeline<STAGES>(
        chunks,
        [&](int i, int s) {
            Chunk chunk(sequence, chunks - 1 - i, length);
            load_async<WARPGROUP>(memory.dy[s], chunk.channels(dy, strip));
            load_async<WARPGROUP>(memory.c[s], chunk.keys(c, strip / GROUP_STRIPS, tile));
            load_async<WARPGROUP>(memory.decays[s], chunk.decays(all_decays, strip));
        },
        [&](int i, int s) {
            const Decays& decays = memory.decays[s];
            store(Chunk(sequence, chunks - 1 - i, length).state(d_states, strip, tile), d_state);
            Left dy = load_left<true>(memory.dy[s]);
            advance(d_state, make_left([&](Place at) { return dy[at] * decays.from_start[at.col]; }), memory.c[s], decays);
        });
    if (d_initial) store(carried(d_initial, sequence, strip, tile), d_state);
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
