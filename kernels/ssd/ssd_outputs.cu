// A chunk's outputs, from its tokens and the state at its start:
//
//     y = from_start * (c S^T) + ((c b^T) * between * weight) x + skip x
//
// A block forms the scores c b^T once and uses them for `share` strips of a group.
// The first slice of the state adds the skip term; later slices add to y.
#include "ssd/ssd.cuh"

constexpr int STAGES = 2;

struct Memory {
    union {
        struct { Shared b[SLICE], c[SLICE]; } keys;  // until the scores are formed
        struct { Shared x, state[SLICE]; } stages[STAGES];
    };
    Decays decays[STAGES];
};

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 && ALIGNED && HEAD_DIM % TILE == 0 ? 3 : 1)
ssd_outputs(Matrix<T> y, Matrix<T> x, Matrix<T> b, Matrix<T> c, Vector<T> states, Vector<Decays> all_decays, Vector<float> skip,
            int length, int share, int first_tile) {
    Memory& memory = shared_memory<Memory>();
    Chunk chunk(blockIdx.x / (STRIPS / share), length);
    int first = blockIdx.x % (STRIPS / share) * share, group = first / GROUP_STRIPS;
    wait_for_inputs();

    UNROLL for (int n = 0; n < SLICE; n++) {
        load_async<WARPGROUP>(memory.keys.b[n], chunk.keys(b, group, first_tile + n));
        load_async<WARPGROUP>(memory.keys.c[n], chunk.keys(c, group, first_tile + n));
    }
    commit_copies();
    tiles_ready();
    Left queries[SLICE];
    Tile scores = {};
    UNROLL for (int n = 0; n < SLICE; n++) {
        queries[n] = load_left(memory.keys.c[n]);
        add_abt(scores, queries[n], memory.keys.b[n]);
    }
    __syncthreads();

    pipeline<STAGES>(
        share,
        [&](int i, int s) {
            load_async<WARPGROUP>(memory.stages[s].x, chunk.channels(x, first + i));
            UNROLL for (int n = 0; n < SLICE; n++)
                load_async<WARPGROUP>(memory.stages[s].state[n], chunk.state(states, first + i, first_tile + n));
            load_async<WARPGROUP>(memory.decays[s], chunk.decays(all_decays, first + i));
        },
        [&](int i, int s) {
            auto& stage = memory.stages[s];
            const Decays& decays = memory.decays[s];
            float through = skip && first_tile == 0 ? skip[(first + i) / HEAD_STRIPS] : 0.f;
            Tile out = {};
            UNROLL for (int n = 0; n < SLICE; n++) add_abt(out, queries[n], stage.state[n]);
            each([&](Place at) { out[at] *= decays.from_start[at.row]; });

            Left mix = make_left([&](Place at) { return scores[at] * decays.between<RANK>(at.row, at.col) * decays.weight[at.col]; });
            add_ab(out, mix, stage.x);

            Left inputs = load_left(stage.x);
            each([&](Place at) { out[at] = fmaf(through, inputs[at], out[at]); });
            if (SLICE < STATE_TILES && first_tile > 0) add(out, chunk.channels(y, first + i));
            store(chunk.channels(y, first + i), out);
        });
}

LAUNCH(WARPGROUP, sizeof(Memory))
