// The scan's values: the previous token's x, times mimo_x.
#include "mamba3/channels.cuh"

extern "C" __global__ void __launch_bounds__(JOB_THREADS)
mamba3_values(Matrix<T> v, Matrix<float> final, Matrix<float> before, Matrix<T> inputs, Vector<float> weights,
              Matrix<int> positions, int length, int tokens, int share) {
    Job job(tokens, share);
    Ranks mimo_x(weights, job.head);
    wait_for_inputs();

    for (int i = 0; i < share && job.real(i); i++) {
        int token = job.token(i), sequence = token / length, t = token % length;
        Channels x = t ? Channels::from(inputs[token - 1] + X_AT + job.column)
                       : Channels::from_state(last_of(before, sequence, job.head)->x);
        repeat<ROWS>([&](int r) { (r < RANK ? x * mimo_x[r] : Channels{}).to(job.row(v, token, r)); });
        if (final && is_last(positions[sequence], t, length))
            Channels::from(inputs[token] + X_AT + job.column).to_state(last_of(final, sequence, job.head)->x);
    }
}

LAUNCH(JOB_THREADS, 0)
