// The gradients of b, c and angle, from the teams' sums. Warps have the jobs of mamba3_norms, for `share` tokens.
// Each vector's row of `partials` is the gradients of b_gain and c_gain.
#include "mamba3/key.cuh"

constexpr int THREADS = 128, JOBS = 2 * KEYS + 1, TEAMS = HEADS / TEAM, GROUP_TEAMS = TEAMS / GROUPS;

extern "C" __global__ void __launch_bounds__(THREADS)
mamba3_norms_backward(Matrix<T> d_inputs, Matrix<float> partials, Matrix<T> team_sums, Vector<float> later, Matrix<T> inputs,
                      Vector<Steps> steps, Vector<float> b_gain, Vector<float> c_gain, float eps, int tokens, int length,
                      int share) {
    int part = global_thread() / 32 / JOBS, job = global_thread() / 32 % JOBS;
    int first = part * share, end = smaller(first + share, tokens);
    wait_for_inputs();
    if (first >= tokens) return;

    if (job < 2 * KEYS) {
        Key gain = Key::from_stored(job < KEYS ? b_gain.data : c_gain.data), d_gain;
        for (i64 token = first; token < end; token++) {
            Key raw = Key::from_stored(inputs[token] + B_AT + job * STATE), d;
            repeat<GROUP_TEAMS>([&](int team) {
                d = d + Key::from(team_sums[token * TEAMS + job % GROUPS * GROUP_TEAMS + team] + job / GROUPS * STATE);
            });
            float scale = inverse_rms(raw, eps);
            Key unit = raw * scale, d_unit = d * gain;
            d_gain = d_gain + d * unit;
            d_unit.add(unit, warp_sum(dot(d_unit, unit)) * (-1.f / STATE));
            (d_unit * scale).to_stored(d_inputs[token] + B_AT + job * STATE);
        }
        d_gain.to_stored(partials[i64(part) * KEYS + job % KEYS] + job / KEYS * STATE);
        return;
    }

    for (int token = first; token < end; token++) {
        int row = token % length % SPAN * ROWS;
        i64 place = (i64(token / length) * ceil_div(length, SPAN) + token % length / SPAN) * HEADS;
        for (int m = lane_id(); m < ANGLES; m += 32) {
            float sum = 0.f, tanh = 2.f * turn_rate(widen(inputs[token][ANGLE_AT + m]));
            _Pragma("unroll 8") for (i64 at = place; at < place + HEADS; at++)
                sum = fmaf(later[at * ANGLES + m], steps[at].dt[row], sum);
            if (!steps[place].reaches_end(row)) sum = 0.f;
            repeat<TEAMS>([&](int team) { sum += widen(team_sums[i64(token) * TEAMS + team][2 * RANK * STATE + m]); });
            d_inputs[token][ANGLE_AT + m] = narrow<T>(sum * (TURN / 2) * fmaf(-tanh, tanh, 1.f));
        }
    }
}

LAUNCH(THREADS, 0)
