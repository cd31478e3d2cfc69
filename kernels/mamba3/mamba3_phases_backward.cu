// Walks the chunks of one sequence and head backwards. `later` gets the gradient of the angles at each chunk's end.
// A sequence that is all padding hands the gradient of its last token's record straight through.
#include "mamba3/mamba3.cuh"

constexpr int THREADS = 64, AHEAD = 16;

extern "C" __global__ void __launch_bounds__(THREADS)
mamba3_phases_backward(Vector<float> later, Matrix<float> d_initial, Matrix<float> d_final, Vector<float> torques,
                       Vector<Pair> phases, Vector<Steps> steps, Matrix<int> positions, int length) {
    int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS, chunks = ceil_div(length, SPAN);
    auto place = [&](int chunk) { return (i64(sequence) * chunks + chunk) * HEADS + head; };
    Last* d_old = last_of(d_initial, sequence, head);
    wait_for_inputs();

    for (int m = threadIdx.x; m < ANGLES; m += THREADS) {
        float sum = 0.f;
        for (int first = chunks - 1; first >= 0; first -= AHEAD) {
            float owed[AHEAD];
            int documents[AHEAD];
            repeat<AHEAD>([&](int i) {
                owed[i] = torques[place(larger(first - i, 0)) * ANGLES + m];
                documents[i] = steps[place(larger(first - i, 0))].decays.document[CHUNK - 1];
            });
            repeat<AHEAD>([&](int i) {
                if (first < i) return;
                later[place(first - i) * ANGLES + m] = sum;
                sum = documents[i] ? owed[i] : owed[i] + sum;
            });
        }
        if (d_old) d_old->turn[m] = phases[place(0) * ANGLES + m] * Pair{0.f, sum};
    }
    __syncthreads();
    if (d_old && positions[sequence][0] < 0) copy_last(d_old, last_of(d_final, sequence, head));
}

LAUNCH(THREADS, 0)
