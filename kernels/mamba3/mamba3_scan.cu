// The chunked scan. With S the state at a chunk's start, and W being `own` within a token and `weight` elsewhere:
//
//     y = from_start * (q S^T) + ((q k^T) * between * W) v + skip v          S = across S + (v * weight * to_end)^T k
//
// A token's weight needs the next token. So a chunk's last token enters S in a product of its own, which a later
// pass can make instead, with the same bits. The first slice adds the skip term; later slices add to y.
// `states`, if present, keeps each S for the backward pass. Without OUTPUTS that is all that it does.
// `initial_z` and `final_z` may be the same tensor.
// With PENDING, `final_z` stops at the settled tokens. mamba3_step.cu repeats this arithmetic bit for bit: keep the two in step.
#include "mamba3/pending.cuh"
#include "mamba3/walk.cuh"

struct SharedStorage : Operands {
    Steps steps;
    int slot, settled_chunks;  // these wait here, as the walk has no register to spare
    float skip;
};

// `v` is transposed.
inline void start_last_token(Tile (&state)[SLICE], const Left& v, Shared* k, float weight) {
    Left scaled = make_left([&](Place at) { return at.index >= 28 && at.col >= TILE - ROWS ? v[at] * weight : 0.f; });
    UNROLL for (int n = 0; n < SLICE; n++) start_product<false, false, TILE - ROWS>(state[n], scaled, k[n]);
}

inline Tile outputs(SharedStorage& memory) {
    const Decays& decays = memory.steps.decays;
    Tile scores = {}, out = {};
    add_abt<SLICE>(scores, memory.q, memory.k);
    Left mix = make_left([&](Place at) {
        Meeting<true> meeting(memory.steps, at);
        float own = memory.steps.own[at.row], share = meeting.between * decays.weight[at.col];
        return scores[at] * (meeting.same_token ? own : share);
    });
    add_abt<SLICE>(out, memory.q, memory.state);
    Left v = load_left(memory.v);
    each([&](Place at) { out[at] = fmaf(out[at], decays.from_start[at.row], memory.skip * v[at]); });
    add_ab(out, mix, memory.v);
    return out;
}

// Lays out the token that an earlier pass ended with, as the end of a chunk.
inline void recall(SharedStorage& memory, const Walk& walk, const Last& old, Vector<float> mimo_x) {
    int column = walk.own_column();
    walk.make_values(memory.v, mimo_x, [&](int i, int j) {
        return walk.own_row(i) >= TILE - ROWS && column + j < walk.width ? old.x[walk.offset + column + j] : 0.f;
    });
    for (int i = threadIdx.x; i < SLICE * TILE * TILE / 2; i += WARPGROUP) {
        int pair = i % (TILE / 2), row = i / (TILE / 2) % TILE, n = i / (TILE * TILE / 2), r = row - (TILE - ROWS);
        Pair key = r >= 0 && r < RANK && 2 * pair < walk.key_width(n) ? old.key[r][walk.first_key(n) / 2 + pair] : Pair{};
        store<2>(memory.k[n].at(row, 2 * pair), {key.re, key.im});
    }
    tiles_ready();
}

extern "C" __global__ void __launch_bounds__(WARPGROUP, RESIDENT)
mamba3_scan(Outputs y, Vector<T> states, Matrix<float> final_z, Matrix<float> initial_z, Matrix<float> initial, Inputs inputs,
            Normed normed, Turns turns, Vector<Steps> steps, Vector<float> b_bias, Vector<float> c_bias, Vector<float> mimo_x,
            Vector<float> skip, Vector<float> dt_bias, Matrix<int> positions, int length, float a_floor,
            Vector<int> slots, int first_tile) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    const Decays& decays = memory.steps.decays;
    Sources sources = {inputs, normed, turns, steps, b_bias, c_bias, mimo_x};
    Walk walk(length, first_tile);
    if (threadIdx.x == 0) memory.slot = slot_of(slots, walk.sequence);
    if (threadIdx.x == 0) memory.skip = walk.first_tile == 0 ? skip[walk.head] : 0.f;
    wait_for_inputs();

    if (PENDING && threadIdx.x == 0) memory.settled_chunks = ceil_div(settled(positions[walk.sequence], length), SPAN);
    Tile state[SLICE] = {};
    auto keep = [&] { repeat<SLICE>([&](int n) { store(walk.carried(final_z[memory.slot], n), state[n]); }); };
    int position = shuffle(positions[walk.sequence][0], 0);
    if (initial && position != 0) {
        UNROLL for (int n = 0; n < SLICE; n++) add(state[n], walk.carried(initial_z[slot_of(slots, walk.sequence)], n));
    }
    if (initial && position > 0) {
        const Last& old = *last_of(initial, slot_of(slots, walk.sequence), walk.head);
        Step step(inputs[walk.first_token(0)], walk.head, dt_bias[walk.head], a_floor);
        recall(memory, walk, old, mimo_x);
        start_last_token(state, load_left<true>(memory.v), memory.k, step.previous_weight(old.own));
        finish(state);
    }

    for (int chunk = 0; chunk < walk.chunks; chunk++) {
        __syncthreads();  // everyone has left the previous chunk
        walk.prepare<OUTPUTS>(memory, memory.steps, sources, chunk, state);
        walk.foresee(sources, chunk + 1);
        if (states) repeat<SLICE>([&](int n) { copy_out(walk.saved(states, chunk, n), memory.state[n]); });
        if constexpr (OUTPUTS) {
            Tile out = outputs(memory);
            if (walk.first_tile > 0) add(out, walk.channels(y, chunk));
            store<true>(walk.channels(y, chunk), out);
        }

        Left v = load_left<true>(memory.v);
        Left scaled = make_left([&](Place at) {
            return at.col < TILE - ROWS ? v[at] * (decays.weight[at.col] * decays.to_end[at.col]) : 0.f;
        });
        UNROLL for (int n = 0; n < SLICE; n++) {
            each([&](Place at) { state[n][at] *= decays.across(); });
            start_ab(state[n], scaled, memory.k[n]);
        }
        if constexpr (PENDING) {
            finish(state);
            if (chunk + 1 == memory.settled_chunks) keep();
        }
        start_last_token(state, v, memory.k, decays.weight[TILE - 1]);
        finish(state);
    }
    if (!PENDING && final_z) keep();
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
