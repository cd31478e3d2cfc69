// Walks a sequence chunk by chunk, with one tile of one head's state in registers:
//
//     states[chunk] = S;    S = across S + (x * weight * to_end)^T b
//
// With REVERSE it carries the state's gradient the other way: x is then dy, b is c, and the scale
// is from_start. `initial` and `final` may be the same tensor, and either may be absent.
#include "ssd/ssd.cuh"

struct Memory {
    Shared x[STAGES], b[STAGES];
    Decays decays[STAGES];
};

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 && ALIGNED && STATE % TILE + HEAD_DIM % TILE == 0 ? 6 : 2)
ssd_states(Vector<T> states, Matrix<float> final, Matrix<float> initial, Matrix<T> x, Matrix<T> b, Vector<Decays> all_decays,
           int length) {
    Memory& memory = shared_memory<Memory>();
    int tile = blockIdx.x % STATE_TILES, strip = blockIdx.x / STATE_TILES % STRIPS, sequence = blockIdx.x / STATE_TILES / STRIPS;
    int chunks = ceil_div(length, CHUNK);
    auto chunk = [&](int i) { return Chunk(i64(sequence) * chunks + (REVERSE ? chunks - 1 - i : i), length); };
    auto carried = [&](Matrix<float> state) {
        int offset = strip % HEAD_STRIPS * TILE;
        float* corner = state[sequence] + i64(strip / HEAD_STRIPS * HEAD_DIM + offset) * STATE + tile * TILE;
        return Window<float>{corner, STATE, HEAD_DIM % TILE ? HEAD_DIM - offset : TILE, STATE % TILE ? STATE - tile * TILE : TILE};
    };
    wait_for_inputs();

    Tile state = {};
    if (initial) add(state, carried(initial));
    pipeline<STAGES>(
        chunks,
        [&](int i, int s) {
            load_async<WARPGROUP>(memory.x[s], chunk(i).channels(x, strip));
            load_async<WARPGROUP>(memory.b[s], chunk(i).keys(b, strip / GROUP_STRIPS, tile));
            load_async<WARPGROUP>(memory.decays[s], chunk(i).decays(all_decays, strip));
        },
        [&](int i, int s) {
            const Decays& decays = memory.decays[s];
            if (!REVERSE && decays.document[0] > 0) state = {};  // a new document: the old state may hold anything
            store(chunk(i).state(states, strip, tile), state);
            each([&](Place at) { state[at] *= decays.across(); });
            Left inputs = load_left<true>(memory.x[s]);
            Left scaled = make_left([&](Place at) {
                return inputs[at] * (REVERSE ? decays.from_start[at.col] : decays.weight[at.col] * decays.to_end[at.col]);
            });
            add_ab(state, scaled, memory.b[s]);
        });
    if (final) store(carried(final), state);
}

LAUNCH(WARPGROUP, sizeof(Memory))
