// A carried state as a plain one, with theta from -pi to pi.
// Given `initial`, it is instead the gradient of that state, and goes back through mamba3_carry, which fixed `own`.
#include "lib/angles.cuh"
#include "extras/scan_state/plain.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
mamba3_plain(Vector<float> s, Vector<float> k, Vector<float> x, Vector<float> theta, Carried in, Carried initial,
             Vector<float> mimo_x) {
    Plain out = {s, k, x, theta};
    const Last& last = in.last();
    wait_for_inputs();

    Key keys[RANK];
    repeat<RANK>([&](int r) {
        keys[r] = Key::from_state(last.key[r]);
        if (warp_id() == 0) keys[r].to_stored(out.k(r));
    });
    for (int p = warp_id(); p < HEAD_DIM; p += WARPS) {
        Key row = Key::from(in.z(p));
        if (!initial.state) repeat<RANK>([&](int r) { row.add(keys[r], last.own * last.x[p] * mimo_scale(mimo_x, r, p)); });
        row.to_stored(out.s(p));
        if (lane_id() == 0) out.x(p) = last.x[p];
    }
    for (int m = threadIdx.x; m < ANGLES; m += THREADS) {
        Pair turn = last.turn[m];  // renormalize drops the NaN that a state may hold ahead of a reset
        out.theta(m) = initial.state ? torque(renormalize(initial.last().turn[m]), turn) : angle_of(turn.re, turn.im);
    }
}

LAUNCH(THREADS, 0)
