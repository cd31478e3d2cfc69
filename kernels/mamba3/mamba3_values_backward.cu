// MIMO's gradient of x. Each share of tokens leaves the gradient of mimo_x in its row of `partials`.
#include "mamba3/channels.cuh"

extern "C" __global__ void __launch_bounds__(JOB_THREADS)
mamba3_values_backward(Matrix<T> d_inputs, Matrix<float> partials, Matrix<T> dv, Matrix<T> inputs, Vector<float> weights,
                       int tokens, int share) {
    Job job(tokens, share);
    Ranks mimo_x(weights, job.head), d_mimo_x;
    wait_for_inputs();

    for (int i = 0; i < share && job.real(i); i++) {
        Channels x = Channels::from(inputs[job.token(i)] + X_AT + job.column), dx;
        repeat<RANK>([&](int r) {
            Channels d = Channels::from(job.row(dv, job.token(i), r));
            dx.add(d, mimo_x[r]);
            d_mimo_x[r].add(d, x);
        });
        dx.to(d_inputs[job.token(i)] + X_AT + job.column);
    }
    if (job.real(0)) d_mimo_x.to(partials[job.part], job.head);
}

LAUNCH(JOB_THREADS, 0)
