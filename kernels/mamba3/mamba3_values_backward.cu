// The gradient of x, which reaches its own token through `mix` and later ones through the scan, and that of `mix`.
// Each share of tokens leaves the gradient of mimo_x in its row of `partials`.
#include "mamba3/channels.cuh"

extern "C" __global__ void __launch_bounds__(JOB_THREADS)
mamba3_values_backward(Matrix<T> d_inputs, Matrix<float> d_mix, Matrix<float> partials, Matrix<float> d_initial,
                       Matrix<float> d_final, Matrix<T> dv, Matrix<T> all_dy, Matrix<float> mix, Matrix<float> before,
                       Matrix<T> inputs, Vector<float> weights, Matrix<int> positions, int length, int tokens, int share) {
    Job job(tokens, share);
    Ranks mimo_x(weights, job.head), d_mimo_x;
    int lane = threadIdx.x % LANES, corner = job.head * RANK * RANK;
    wait_for_inputs();

    for (int i = 0; i < share; i++) {
        int token = job.token(i), sequence = token / length, t = token % length;
        Channels x = Channels::from(inputs[token] + X_AT + job.column, job.real(i)), dx;
        Ranks dy, d_values;
        repeat<RANK>([&](int r) {
            dy[r] = Channels::from(job.row(all_dy, token, r));
            d_values[r] = Channels::from(job.row(dv, token + 1, r), t + 1 < length);
        });
        repeat<RANK>([&](int r) {
            repeat<RANK>([&](int s) { d_values[s].add(dy[r], mix[token][corner + r * RANK + s]); });
        });
        repeat<RANK>([&](int r) {
            float products[ROWS] = {};
            repeat<RANK>([&](int s) { products[s] = dot(dy[r] * x, mimo_x[s]); });
            float total = scatter_sums<LANES>(products);
            if (job.real(i) && lane < RANK) d_mix[token][corner + r * RANK + lane] = total;
            dx.add(d_values[r], mimo_x[r]);
            d_mimo_x[r].add(d_values[r], x);
        });
        if (!job.real(i)) continue;

        if (d_final && is_last(positions[sequence], t, length))
            dx.add(Channels::from_state(last_of(d_final, sequence, job.head)->x), 1.f);
        dx.to(d_inputs[token] + X_AT + job.column);
        if (t == 0) {
            Channels old_x = Channels::from_state(last_of(before, sequence, job.head)->x), d_old_x;
            repeat<RANK>([&](int r) {
                Channels d = Channels::from(job.row(dv, token, r));
                d_old_x.add(d, mimo_x[r]);
                d_mimo_x[r].add(d, old_x);
            });
            if (d_initial) d_old_x.to_state(last_of(d_initial, sequence, job.head)->x);
        }
    }
    if (MIMO && job.real(0)) d_mimo_x.to(partials[job.part], job.head);
}

LAUNCH(JOB_THREADS, 0)
