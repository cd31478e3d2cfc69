// Walks a sequence chunk by chunk, with a strip's state in the registers of a warpgroup:
//
//     y = from_start * (c S^T) + ((c b^T) * between * weight) x + skip x
//     S = across S + (x * weight * to_end)^T b
//
// A block's SHARE warpgroups take strips of one group, and load b and c once between them.
// The first slice of the state adds the skip term; later slices add to y. `states` gets S at each
// chunk's start. It may be absent, as may `initial` and `final`, which may be the same tensor, and are PACKED or plain.
// With few sequences, `parts` blocks share each walk. A block makes the outputs of its part of the chunks, and only
// carries the state through those before, which is quick. `initial` and `final` must then differ.
// mamba2/mamba2_step.cu repeats this arithmetic for one token, bit for bit: keep the two in step.
#include "ssd/ssd.cuh"

constexpr int THREADS = SHARE * WARPGROUP;

struct Stage {
    Shared b[SLICE], c[SLICE], x[SHARE];
};

constexpr int ROOM = (SHARED_LIMIT - SHARE * SLICE * sizeof(Shared) - 1024) / (sizeof(Stage) + SHARE * sizeof(Decays));
constexpr int STAGES = smaller(4, ROOM);

struct SharedStorage {
    Stage stages[STAGES];
    Shared rounded[SHARE][SLICE];  // the state, as the right-hand side of a product
    Decays decays[STAGES][SHARE];
    int final_slot, first_strip;  // these wait here, as the walk has no register to spare
};

inline Tile outputs(Stage& stage, Shared& x, Shared* state, const Decays& decays, float skip) {
    Tile scores = {}, y = {};
    add_abt<SLICE>(scores, stage.c, stage.b);
    Left mix = make_left([&](Place at) { return scores[at] * decays.between(at.row, at.col) * decays.weight[at.col]; });

    add_abt<SLICE>(y, stage.c, state);
    each([&](Place at) { y[at] *= decays.from_start[at.row]; });
    add_ab(y, mix, x);
    Left inputs = load_left(x);
    each([&](Place at) { y[at] = fmaf(skip, inputs[at], y[at]); });
    return y;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
ssd_forward(Matrix<T> y, Vector<T> states, Matrix<float> final, Matrix<float> initial, Matrix<T> x, Matrix<T> b, Matrix<T> c,
            Vector<Decays> all_decays, Vector<float> skip, Vector<int> final_slots, Vector<int> initial_slots, int length,
            int parts, int first_tile) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int mine = warpgroup_id(), walk = blockIdx.x / parts, part = blockIdx.x % parts, chunks = ceil_div(length, CHUNK);
    int sequence = walk / (STRIPS / SHARE), strip = walk % (STRIPS / SHARE) * SHARE + mine;
    int first_own = i64(chunks) * part / parts, end = i64(chunks) * (part + 1) / parts;
    float through = first_tile == 0 ? skip[strip / HEAD_STRIPS] : 0.f;
    if (threadIdx.x == 0) memory.final_slot = slot_of(final_slots, sequence), memory.first_strip = strip;
    int initial_slot = slot_of(initial_slots, sequence);
    wait_for_inputs();

    Tile state[SLICE] = {};
    UNROLL for (int n = 0; n < SLICE; n++)
        if (initial) state[n] = load_carried<PACKED>(initial, initial_slot, strip, first_tile + n);
    pipeline<STAGES>(
        end,
        [&](int i, int s) {
            Chunk chunk(sequence, i, length);
            Stage& stage = memory.stages[s];
            UNROLL for (int n = 0; n < SLICE; n++) {
                if (2 * n % SHARE == mine) load_async<WARPGROUP>(stage.b[n], chunk.keys(b, strip / GROUP_STRIPS, first_tile + n));
                if ((2 * n + 1) % SHARE == mine && i >= first_own)
                    load_async<WARPGROUP>(stage.c[n], chunk.keys(c, strip / GROUP_STRIPS, first_tile + n));
            }
            load_async<WARPGROUP>(stage.x[mine], chunk.channels(x, strip));
            load_async<WARPGROUP>(memory.decays[s][mine], chunk.decays(all_decays, strip));
        },
        [&](int i, int s) {
            Chunk chunk(sequence, i, length);
            Stage& stage = memory.stages[s];
            const Decays& decays = memory.decays[s][mine];
            UNROLL for (int n = 0; n < SLICE; n++)
                if (decays.document[0] > 0) state[n] = {};  // a new document: the old state may hold anything
            if (i >= first_own) {
                UNROLL for (int n = 0; n < SLICE; n++) store(memory.rounded[mine][n], state[n]);
                warpgroup_tiles_ready();
                UNROLL for (int n = 0; n < SLICE; n++)
                    if (states) copy_out(chunk.state(states, strip, first_tile + n), memory.rounded[mine][n]);

                Tile out = outputs(stage, stage.x[mine], memory.rounded[mine], decays, through);
                if (SLICE < STATE_TILES && first_tile > 0) add(out, chunk.channels(y, strip));
                store(chunk.channels(y, strip), out);
            }
            Left written = decays_to_end(load_left<true>(stage.x[mine]), decays);
            UNROLL for (int n = 0; n < SLICE; n++) start_advance(state[n], written, stage.b[n], decays);
            finish(state);
        });
    UNROLL for (int n = 0; n < SLICE; n++)
        if (final && end == chunks) store_carried<PACKED>(final, memory.final_slot, memory.first_strip + mine, first_tile + n, state[n]);
}

LAUNCH(THREADS, sizeof(SharedStorage))
