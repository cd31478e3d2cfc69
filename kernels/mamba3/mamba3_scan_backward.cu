// Walks a sequence backwards with dS, the gradient of the state at each chunk's end, in registers.
// With M = (q k^T) * between * W and G = (dy v^T) * between * W, as in mamba3_scan:
//
//     dv = weight * to_end * (k dS^T) + M^T dy + skip dy      dk = (weight * to_end * v) dS + G^T q
//     dq = from_start * (dy S) + G k                          dS = across dS + (from_start * dy)^T q
//
// Each strip has columns of its own in dq and dk. Later slices add to dv.
#include "mamba3/walk.cuh"

using KeyGradients = Rows<T, STRIPS * STATE>;
using ValueGradients = Rows<T, MIMO ? CHANNELS : INPUT_STRIDE>;  // without MIMO, v is x

struct Memory : Operands {  // `state` holds dS and then S; `v` holds v and then G^T
    Shared dy;
    Steps steps;
};

// What the pairs of rows within a chunk give. In these tiles a row writes and a column reads.
struct Within {
    Left m, g;
    RowSums d_weight;
};

// Here flows arrive by column and leave by row, so `leaving` takes the arrivals, negated.
inline Within within_chunk(Memory& memory, DecayGradients& d_decays, float* d_own) {
    const Decays& decays = memory.steps.decays;
    Tile products = {}, pairs = {};
    UNROLL for (int n = 0; n < SLICE; n++) add_abt(products, load_left(memory.k[n]), memory.q[n]);
    Left scores = to_left(products);
    add_abt(pairs, load_left(memory.v), memory.dy);

    Within within;
    RowSums own;
    ColumnSums arrivals;
    each([&](Place at) {
        bool same = same_token(at.row, at.col);
        float between = decays.between<ROWS>(at.col, at.row), weight = decays.weight[at.row], own_weight = memory.steps.own[at.row];
        float product = scores[at] * pairs[at], crossing = same ? 0.f : product * between;
        own.add(at, same ? product : 0.f);
        within.d_weight.add(at, crossing);
        arrivals.add(at, crossing * -weight);
        float share = same ? own_weight : between * weight;
        products[at] = scores[at] * share;
        pairs[at] *= share;
    });
    within.m = to_left(products), within.g = to_left(pairs);
    own.store(d_own);
    arrivals.store(d_decays.leaving[warp_id()]);
    return within;
}

extern "C" __global__ void __launch_bounds__(WARPGROUP)
mamba3_scan_backward(KeyGradients dq, KeyGradients dk, ValueGradients dv, Vector<DecayGradients> all_d_decays, Vector<float> d_owns,
                     Matrix<float> d_initial_z, Matrix<float> d_final_z, Outputs dy, Vector<T> states, Inputs inputs,
                     Normed normed, Turns turns, Vector<Steps> steps, Vector<float> b_bias, Vector<float> c_bias,
                     Vector<float> mimo_x, Vector<float> skip, int length, int first_tile) {
    Memory& memory = shared_memory<Memory>();
    const Decays& decays = memory.steps.decays;
    Sources sources = {inputs, normed, turns, steps, b_bias, c_bias, mimo_x};
    Walk walk(length, first_tile);
    float through = walk.first_tile == 0 ? skip[walk.head] : 0.f;
    wait_for_inputs();

    Tile d_state[SLICE] = {};
    if (d_final_z) repeat<SLICE>([&](int n) { add(d_state[n], walk.carried(d_final_z, n)); });

    for (int chunk = walk.chunks - 1; chunk >= 0; chunk--) {
        i64 part = (walk.number(chunk) * STRIPS + walk.strip) * SLICES + walk.first_tile / SLICE;
        DecayGradients& d_decays = all_d_decays[part];
        __syncthreads();  // everyone has left the previous chunk
        load_async<WARPGROUP>(memory.dy, walk.channels(dy, chunk));
        UNROLL for (int n = 0; n < SLICE; n++) store(memory.state[n], d_state[n]);
        walk.prepare(memory, memory.steps, sources, chunk);
        walk.foresee(sources, chunk - 1);
        prefetch(walk.saved(states, chunk, 0) + threadIdx.x * (SLICE * TILE * TILE / WARPGROUP));
        if (chunk > 0 && threadIdx.x < TILE) prefetch(walk.channels(dy, chunk - 1).at(threadIdx.x, 0));

        Within within = within_chunk(memory, d_decays, d_owns + part * CHUNK);
        RowSums net;  // the flow that arrives at a row, less what leaves it for the chunk's other rows
        repeat<2>([&](int i) { net.values[i] = -within.d_weight.values[i] * decays.weight[place(2 * i).row]; });

        Tile out = {};
        UNROLL for (int n = 0; n < SLICE; n++) add_abt(out, load_left(memory.k[n]), memory.state[n]);
        Left v = load_left(memory.v);
        RowSums to_end;
        each([&](Place at) {
            out[at] *= decays.to_end[at.row];
            to_end.add(at, out[at], v[at]);
            out[at] *= decays.weight[at.row];
        });
        repeat<2>([&](int i) { within.d_weight.values[i] += to_end.values[i]; });
        to_end.store(d_decays.to_end), within.d_weight.store(d_decays.weight);
        add_ab(out, within.m, memory.dy);

        v = load_left(memory.v);  // again: cheaper than holding it
        Left read = load_left(memory.dy);
        float d_skip = 0.f;
        each([&](Place at) {
            out[at] = fmaf(through, read[at], out[at]);
            d_skip = fmaf(read[at], v[at], d_skip);
        });
        d_skip = warp_sum(d_skip);
        if (lane_id() == 0) d_decays.skip[warp_id()] = walk.first_tile == 0 ? d_skip : 0.f;
        if (walk.first_tile > 0) add(out, walk.channels(dv, chunk));
        store(walk.channels(dv, chunk), out);

        Left scaled = make_left([&](Place at) { return v[at] * (decays.weight[at.row] * decays.to_end[at.row]); });
        UNROLL for (int n = 0; n < SLICE; n++) {
            out = {};
            add_ab(out, scaled, memory.state[n]);
            add_ab(out, within.g, memory.q[n]);
            store(walk.keys(dk, walk.strip, chunk, n), out);
        }

        __syncthreads();  // everyone is done with dS and v
        repeat<SLICE>([&](int n) { load_async<WARPGROUP>(memory.state[n], {walk.saved(states, chunk, n), TILE, TILE, TILE}); });
        commit_copies();
        each([&](Place at) { out[at] = within.g[at]; });
        store(memory.v, out);
        tiles_ready();

        float across = 0.f;
        UNROLL for (int n = 0; n < SLICE; n++) {
            out = {};
            add_ab(out, load_left(memory.dy), memory.state[n]);
            Left q = load_left(memory.q[n]);
            each([&](Place at) {
                out[at] *= decays.from_start[at.row];
                net.add(at, out[at], q[at]);
            });
            add_ab(out, load_left<true>(memory.v), memory.k[n]);
            store(walk.keys(dq, walk.strip, chunk, n), out);

            Left state = load_left(memory.state[n]);
            each([&](Place at) {
                d_state[n][at] *= decays.across();
                across = fmaf(state[at], d_state[n][at], across);
            });
        }
        net.store(d_decays.arriving);
        across = warp_sum(across);
        if (lane_id() == 0) d_decays.across[warp_id()] = across;

        read = load_left<true>(memory.dy);
        scaled = make_left([&](Place at) { return read[at] * decays.from_start[at.col]; });
        UNROLL for (int n = 0; n < SLICE; n++) add_ab(d_state[n], scaled, memory.q[n]);
    }
    if (d_initial_z) repeat<SLICE>([&](int n) { store(walk.carried(d_initial_z, n), d_state[n]); });
}

LAUNCH(WARPGROUP, sizeof(Memory))
