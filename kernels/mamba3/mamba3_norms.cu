// What a token's heads share: b and c, normed, and the rates at which the pairs turn.
// A warp takes one vector of b or c, and one more warp takes the rates.
#include "mamba3/key.cuh"

constexpr int THREADS = 256, JOBS = 2 * KEYS + 1;

extern "C" __global__ void __launch_bounds__(THREADS)
mamba3_norms(Matrix<T> normed, Matrix<float> rates, Matrix<T> inputs, Vector<float> b_gain, Vector<float> c_gain, float eps,
             int tokens) {
    i64 token = global_thread() / 32 / JOBS;
    int job = global_thread() / 32 % JOBS;
    Key gain = Key::from_stored(job < KEYS ? b_gain.data : c_gain.data);
    wait_for_inputs();
    if (token >= tokens) return;

    if (job < 2 * KEYS) {
        Key raw = Key::from_stored(inputs[token] + B_AT + job * STATE);
        int column = (job / KEYS * GROUPS + job % GROUPS) * STATE;
        (raw * inverse_rms(raw, eps) * gain).to(normed[token * ROWS + job % KEYS / GROUPS] + column);
    } else {
        for (int m = lane_id(); m < ANGLES; m += 32) rates[token][m] = turn_rate(widen(inputs[token][ANGLE_AT + m]));
    }
}

LAUNCH(THREADS, 0)
