// Walks a sequence with SLICE tiles of the state in registers, and writes it at each chunk's edge. It goes backwards with
// the state's GRADIENT, or else forwards, to make again the states that ssd_forward did not keep, with the same bits:
//
//     states[chunk] = S;       S = across S + (x * weight * to_end)^T b
//     states[chunk] = dS;      dS = across dS + (dy * from_start)^T c
//
// `first` is what the walk starts from, and `last` what it leaves. Either may be absent.
#include "ssd/ssd.cuh"

constexpr int SLICES = STATE_TILES / SLICE;

struct SharedStorage {
    Shared values[STAGES], keys[STAGES][SLICE];
    Decays decays[STAGES];
};

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 && ALIGNED && STATE % TILE + HEAD_DIM % TILE == 0 ? 3 : 2)
ssd_states(Vector<T> states, Matrix<float> last, Matrix<float> first, Matrix<T> values, Matrix<T> keys,
           Vector<Decays> all_decays, int length) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int first_tile = blockIdx.x % SLICES * SLICE, strip = blockIdx.x / SLICES % STRIPS, sequence = blockIdx.x / SLICES / STRIPS;
    int chunks = ceil_div(length, CHUNK);
    auto chunk_at = [&](int i) { return Chunk(sequence, GRADIENT ? chunks - 1 - i : i, length); };
    wait_for_inputs();

    Tile state[SLICE] = {};
    UNROLL for (int n = 0; n < SLICE; n++)
        if (first) add(state[n], carried(first, sequence, strip, first_tile + n));
    pipeline<STAGES>(
        chunks,
        [&](int i, int s) {
            load_async<WARPGROUP>(memory.values[s], chunk_at(i).channels(values, strip));
            UNROLL for (int n = 0; n < SLICE; n++)
                load_async<WARPGROUP>(memory.keys[s][n], chunk_at(i).keys(keys, strip / GROUP_STRIPS, first_tile + n));
            load_async<WARPGROUP>(memory.decays[s], chunk_at(i).decays(all_decays, strip));
        },
        [&](int i, int s) {
            const Decays& decays = memory.decays[s];
            UNROLL for (int n = 0; n < SLICE; n++) {
                if (!GRADIENT && decays.document[0] > 0) state[n] = {};
                store(chunk_at(i).state(states, strip, first_tile + n), state[n]);
            }
            Left own = load_left<true>(memory.values[s]);
            Left added = GRADIENT ? make_left([&](Place at) { return own[at] * decays.from_start[at.col]; })
                                  : decays_to_end(own, decays);
            UNROLL for (int n = 0; n < SLICE; n++) start_advance(state[n], added, memory.keys[s][n], decays);
            finish(state);
        });
    UNROLL for (int n = 0; n < SLICE; n++)
        if (last) store(carried(last, sequence, strip, first_tile + n), state[n]);
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
