// Walks a sequence backwards with dS, the gradient of the state at each chunk's end, in registers.
// With M = (q k^T) * between * W and G = (dy v^T) * between * W, as in mamba3_scan:
//
//     dv = weight * to_end * (k dS^T) + M^T dy + skip dy      dk = (weight * to_end * v) dS + G^T q
//     dq = from_start * (dy S) + G k                          dS = across dS + (from_start * dy)^T q
//
// Each strip has columns of its own in dq and dk. Without MIMO, v is x. Later slices add to dx.
#include "mamba3/walk.cuh"

using KeyGradients = Rows<T, STRIPS * STATE>;

struct SharedStorage : Operands {  // `state` holds dS and then S; with MIMO, `v` holds v and then dv
    Shared dy, g;
    Steps steps;
};

// Returns M^T, and leaves G^T in `g`. In these tiles a row writes and a column reads.
// So flows leave by row, as `d_weight` times the weight, and arrive by column: `leaving` takes those, negated.
inline Left within_chunk(SharedStorage& memory, RowSums& d_weight, float* d_owns, float* leaving) {
    Tile mix = {}, pairs = {};
    add_abt<SLICE>(mix, memory.k, memory.q);
    start_abt(pairs, &memory.v, &memory.dy);
    store(memory.g, mix);  // there are no registers for two whole tiles and the work on them
    finish(pairs);
    __syncwarp();
    Left scores = load_left(memory.g);

    RowSums d_own;
    ColumnSums arrivals;
    each([&](Place at) {
        Meeting<false> meeting(memory.steps, at);
        float weight = memory.steps.decays.weight[at.row], own = memory.steps.own[at.row];
        float product = scores[at] * pairs[at], crossing = product * meeting.between;
        d_own.add(at, meeting.same_token ? product : 0.f);
        d_weight.add(at, crossing);
        arrivals.add(at, crossing * -weight);
        float share = meeting.same_token ? own : meeting.between * weight;
        mix[at] = scores[at] * share, pairs[at] *= share;
    });
    store(memory.g, pairs);
    d_own.store(d_owns), arrivals.store(leaving);
    __syncwarp();  // a warp reads back only its own rows until the next barrier
    return to_left(mix);
}

// From dv to the gradients of x and mimo_x. A thread takes one channel of half the chunk's tokens, and each half
// adds to its own row of `partials`, which has two for each sequence.
inline void values_backward(Inputs dx, Matrix<float> partials, Shared& dv, const Sources& from, const Walk& walk, int chunk) {
    constexpr int HALF = SPAN / 2;
    int half = walk.thread / TILE, col = walk.thread % TILE, tokens = walk.tokens(chunk) - half * HALF;
    int channel = walk.head * HEAD_DIM + walk.offset + col, first_weight = walk.of_rank(0, HEAD_DIM, walk.offset + col);
    if (col >= walk.width) return;
    i64 first = walk.first_token(chunk) + half * HALF;
    float* sums = partials[2 * walk.sequence + half] + first_weight;
    bool begun = walk.first_tile > 0 || chunk < walk.chunks - 1;

    float x[HALF], weight[RANK], d_weight[RANK];
    repeat<HALF>([&](int i) { x[i] = load<1>(from.inputs[first + i] + X_AT + channel, i < tokens)[0]; });
    repeat<RANK>([&](int r) {
        weight[r] = from.mimo_x[first_weight + r * HEAD_DIM], d_weight[r] = load<1>(sums + r * HEAD_DIM, begun)[0];
    });
    repeat<HALF>([&](int i) {
        T* to = dx[first + i] + channel;
        float sum = load<1>(to, walk.first_tile > 0 && i < tokens)[0];
        repeat<RANK>([&](int r) {
            float d = widen(*dv.at((half * HALF + i) * ROWS + r, col));
            sum = fmaf(d, weight[r], sum), d_weight[r] = fmaf(d, x[i], d_weight[r]);
        });
        if (i < tokens) *to = narrow<T>(sum);
    });
    repeat<RANK>([&](int r) { sums[r * HEAD_DIM] = d_weight[r]; });
}

extern "C" __global__ void __launch_bounds__(WARPGROUP, RESIDENT)
mamba3_scan_backward(KeyGradients dq, KeyGradients dk, Inputs dx, Matrix<float> partials, Vector<DecayGradients> all_d_decays,
                     Vector<float> d_owns, Vector<StateTorques> state_torques, Matrix<float> d_initial_z,
                     Matrix<float> d_final_z, Outputs dy, Vector<T> states, Inputs inputs, Normed normed, Turns turns,
                     Vector<Steps> steps, Vector<float> b_bias, Vector<float> c_bias, Vector<float> mimo_x, Vector<float> skip,
                     int length, int first_tile) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    const Decays& decays = memory.steps.decays;
    Sources sources = {inputs, normed, turns, steps, b_bias, c_bias, mimo_x};
    Walk walk(length, first_tile);
    wait_for_inputs();

    Tile d_state[SLICE] = {};
    if (d_final_z) repeat<SLICE>([&](int n) { add(d_state[n], walk.carried(d_final_z[walk.sequence], n)); });

    for (int chunk = walk.chunks - 1; chunk >= 0; chunk--) {
        i64 part = (walk.number(chunk) * STRIPS + walk.strip) * SLICES + walk.first_tile / SLICE;
        DecayGradients& d_decays = all_d_decays[part];
        __syncthreads();  // everyone has left the previous chunk
        load_async<WARPGROUP>(memory.dy, walk.channels(dy, chunk));
        walk.prepare(memory, memory.steps, sources, chunk, d_state);
        walk.foresee(sources, chunk - 1);
        if (warp_id() == 0) prefetch_all(walk.saved(states, chunk, 0).data, SLICE * sizeof(Shared));

        RowSums d_weight, to_end, net;  // `net` is the flow that arrives from the state, less what leaves for later rows
        Left mix = within_chunk(memory, d_weight, d_owns + part * CHUNK, d_decays.leaving[warp_id()]);

        Tile out = {};
        add_abt<SLICE>(out, memory.k, memory.state);
        Left v = load_left(memory.v);
        each([&](Place at) {
            float value = out[at] * decays.to_end[at.row];
            to_end.add(at, value, v[at]);
            out[at] = value * decays.weight[at.row];
        });
        repeat<2>([&](int i) {
            net.values[i] = -d_weight.values[i] * decays.weight[place(2 * i).row];
            d_weight.values[i] += to_end.values[i];
        });
        to_end.store(d_decays.to_end), d_weight.store(d_decays.weight);
        add_ab(out, mix, memory.dy);

        v = load_left(memory.v);
        Left read = load_left(memory.dy);
        float through = walk.first_tile == 0 ? skip[walk.head] : 0.f, d_skip = 0.f;
        each([&](Place at) { d_skip = fmaf(read[at], v[at], d_skip), out[at] = fmaf(through, read[at], out[at]); });
        d_skip = walk.first_tile == 0 ? warp_sum(d_skip) : 0.f;
        if (lane_id() == 0) d_decays.skip[warp_id()] = d_skip;
        if (!MIMO && walk.first_tile > 0) add(out, walk.channels(dx, chunk));
        if (MIMO) store(memory.v, out);
        else store(walk.channels(dx, chunk), out);

        Left scaled = make_left([&](Place at) { return v[at] * (decays.weight[at.row] * decays.to_end[at.row]); });
        NO_UNROLL for (int n = 0; n < SLICE; n++) {
            out = {};
            Left g = load_left(memory.g);
            start_ab(out, scaled, memory.state[n]);
            add_ab(out, g, memory.q[n]);
            store<true>(walk.keys(dk, walk.strip, chunk, n), out);
        }

        __syncthreads();  // everyone is done with dS, and all of G and dv are there
        repeat<SLICE>([&](int n) { load_async<WARPGROUP>(memory.state[n], walk.saved(states, chunk, n)); });
        commit_copies();
        if (MIMO) values_backward(dx, partials, memory.v, sources, walk, chunk);
        tiles_ready();

        NO_UNROLL for (int n = 0; n < SLICE; n++) {
            out = {};
            add_ab(out, memory.dy, memory.state[n]);
            Left q = load_left(memory.q[n]);
            each([&](Place at) { out[at] *= decays.from_start[at.row], net.add(at, out[at], q[at]); });
            add_ab(out, load_left<true>(memory.g), memory.k[n]);
            store<true>(walk.keys(dq, walk.strip, chunk, n), out);
        }
        net.store(d_decays.arriving);

        float across = 0.f;
        UNROLL for (int n = 0; n < SLICE; n++) {
            Left state = load_left(memory.state[n]);
            each([&](Place at) { d_state[n][at] *= decays.across(), across = fmaf(state[at], d_state[n][at], across); });
        }
        across = warp_sum(across);
        if (lane_id() == 0) d_decays.across[warp_id()] = across;

        read = load_left<true>(memory.dy);
        scaled = make_left([&](Place at) { return read[at] * decays.from_start[at.col]; });
        UNROLL for (int n = 0; n < SLICE; n++) start_ab(d_state[n], scaled, memory.q[n]);
        finish(d_state);

        UNROLL for (int n = 0; n < SLICE; n++) {
            if (walk.first_key(n) >= 2 * ANGLES) continue;
            Left state = load_left(memory.state[n]);
            ColumnSums terms;
            each([&](Place at) { terms.add(at, (at.index % 2 ? -state[at] : state[at]) * d_state[n].values[at.index ^ 1]); });
            terms.store(state_torques[walk.number(chunk) * STRIPS + walk.strip].terms[warp_id()] + walk.first_key(n));
        }
    }
    if (d_initial_z) repeat<SLICE>([&](int n) { store(walk.carried(d_initial_z[walk.sequence], n), d_state[n]); });
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
