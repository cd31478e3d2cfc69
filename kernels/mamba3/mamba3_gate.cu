// From the scan's output to the mixer's: norms, gates, and sums over the ranks.
#include "mamba3/channels.cuh"

extern "C" __global__ void __launch_bounds__(JOB_THREADS)
mamba3_gate(Matrix<T> out, Matrix<T> scanned, Matrix<T> inputs, Vector<float> mimo_z, Vector<float> mimo_o, Vector<float> gain,
            float eps, int tokens, int share) {
    Job job(tokens, share);
    Gate gate(mimo_z, mimo_o, gain, job.head);
    wait_for_inputs();

    for (int i = 0; i < share; i++) {
        int token = job.token(i);
        Channels z = Channels::from(inputs[token] + Z_AT + job.column);
        Ranks y;
        repeat<RANK>([&](int r) { y[r] = Channels::from(job.row(scanned, token, r)); });
        Channels gated = gate.output(y, z, eps);
        if (job.real(i)) gated.to(out[token] + job.column);
    }
}

LAUNCH(JOB_THREADS, 0)
