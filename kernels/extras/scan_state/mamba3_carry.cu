// A plain state as a carried one, with Z = S and own = 0.
// Given `final`, it is instead the gradient of the plain form of that state, and goes back through mamba3_plain.
// The sequence's row of `partials` then gets the gradient of mimo_x.
#include "extras/scan_state/plain.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
mamba3_carry(Carried out, Matrix<float> partials, Vector<float> s, Vector<float> k, Vector<float> x, Vector<float> theta,
             Carried final, Vector<float> mimo_x) {
    Plain in = {s, k, x, theta};
    Last& last = out.last();
    wait_for_inputs();

    Key keys[RANK];
    float own = final.state ? final.last().own : 0.f, d_own = 0.f;
    if (final.state) repeat<RANK>([&](int r) { keys[r] = Key::from_state(final.last().key[r]); });
    for (int p = warp_id(); p < HEAD_DIM; p += WARPS) {
        Key row = Key::from_stored(in.s(p));
        float through = 0.f, input = final.state ? final.last().x[p] : 0.f;
        row.to(out.z(p));
        if (final.state) repeat<RANK>([&](int r) {
            float along = warp_sum(dot(row, keys[r]));
            through = fmaf(along, mimo_scale(mimo_x, r, p), through);
            if (MIMO && lane_id() == 0) partials[own_sequence()][mimo_place(r, p)] = own * input * along;
        });
        if (lane_id() == 0) last.x[p] = fmaf(own, through, in.x(p)), d_own = fmaf(through, input, d_own);
    }
    for (int r = warp_id(); r < RANK; r += WARPS) {
        Key key = Key::from_stored(in.k(r));
        _Pragma("unroll 4") for (int p = 0; p < (final.state ? HEAD_DIM : 0); p++)
            key.add(Key::from_stored(in.s(p)), own * final.last().x[p] * mimo_scale(mimo_x, r, p));
        key.to_state(last.key[r]);
    }
    for (int m = threadIdx.x; m < ANGLES; m += THREADS)
        last.turn[m] = final.state ? final.last().turn[m] * Pair{0.f, in.theta(m)} : rotation(wrap(in.theta(m) / TURN));
    d_own = block_sum<THREADS>(d_own);
    if (threadIdx.x == 0) last.own = d_own;
}

LAUNCH(THREADS, 0)
