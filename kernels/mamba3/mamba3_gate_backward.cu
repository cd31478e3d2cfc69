// The gradients of y and z. Each share of tokens leaves a row of `partials`: the gradients of mimo_z and mimo_o
// if MIMO, then that of the gain if NORM. `all_out`, if present, gets mamba3_gate's result again.
#include "mamba3/channels.cuh"

extern "C" __global__ void __launch_bounds__(JOB_THREADS)
mamba3_gate_backward(Matrix<T> all_out, Matrix<T> all_dy, Matrix<T> d_inputs, Matrix<float> partials, Matrix<T> all_d_out,
                     Matrix<T> scanned, Matrix<T> inputs, Vector<float> mimo_z, Vector<float> mimo_o, Vector<float> gain,
                     float eps, int tokens, int share) {
    Job job(tokens, share);
    Gate gate(mimo_z, mimo_o, gain, job.head);
    Ranks d_mimo_z, d_mimo_o;
    Channels d_gain;
    wait_for_inputs();

    for (int i = 0; i < share; i++) {
        int token = job.token(i);
        Channels z = Channels::from(inputs[token] + Z_AT + job.column);
        Channels d_out = Channels::from(all_d_out[token] + job.column, job.real(i)), dz, out;
        Ranks units, dy;
        repeat<RANK>([&](int r) { units[r] = Channels::from(job.row(scanned, token, r)); });
        repeat<RANK>([&](int r) {
            float scale = NORM ? inverse_rms(units[r], eps) : 1.f;
            units[r] = units[r] * scale;
            Channels y = NORM ? units[r] * gate.gain : units[r], gates = z * gate.mimo_z[r], d_gated = d_out * gate.mimo_o[r];
            auto opened = Channels::make([&](int j) { return silu(gates[j]); });
            auto d_gates = Channels::make([&](int j) { return d_gated[j] * y[j] * silu_slope(gates[j]); });
            out.add(y * opened, gate.mimo_o[r]);
            d_mimo_o[r].add(d_out, y * opened);
            d_mimo_z[r].add(d_gates, z);
            dz.add(d_gates, gate.mimo_z[r]);
            dy[r] = d_gated * opened;
            if constexpr (NORM) {
                d_gain.add(dy[r], units[r]);
                dy[r] = dy[r] * gate.gain;
                dy[r].add(units[r], -mean_product(dy[r], units[r]));
                dy[r] = dy[r] * scale;
            }
        });
        if (!job.real(i)) continue;
        repeat<ROWS>([&](int r) { (r < RANK ? dy[r] : Channels{}).to(job.row(all_dy, token, r)); });
        dz.to(d_inputs[token] + Z_AT + job.column);
        if (all_out) out.to(all_out[token] + job.column);
    }

    if (!job.real(0)) return;
    if (MIMO) d_mimo_z.to(partials[job.part], job.head), d_mimo_o.to(partials[job.part] + RANK * CHANNELS, job.head);
    if (NORM) d_gain.to(partials[job.part] + (MIMO ? 2 * RANK * CHANNELS : 0) + job.column);
}

LAUNCH(JOB_THREADS, 0)
