// Walks the chunks of one sequence and head backwards. `later` gets the gradient of the angles at each chunk's end.
// Adding up the chunks' torques would add up their rounding errors too. But to turn the state and all that follows it
// changes nothing except the final state, so the torque on all that follows is the final one less the state's.
// A sequence that is all padding hands the gradient of its last token's record straight through.
#include "lib/positions.cuh"
#include "mamba3/mamba3.cuh"

constexpr int THREADS = 64, AHEAD = 8;

extern "C" __global__ void __launch_bounds__(THREADS)
mamba3_phases_backward(Vector<float> later, Matrix<float> d_initial, Matrix<float> d_final, Vector<float> torques,
                       Vector<StateTorques> state_torques, Vector<Pair> phases, Vector<Steps> steps, Matrix<int> positions,
                       int length) {
    int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS, chunks = ceil_div(length, SPAN);
    auto place = [&](int chunk) { return (i64(sequence) * chunks + chunk) * HEADS + head; };
    Last* d_old = last_of(d_initial, sequence, head);
    wait_for_inputs();

    int closing = (unpadded(positions[sequence], length) - 1) / SPAN;  // the chunk with the last token
    for (int m = threadIdx.x; m < ANGLES; m += THREADS) {
        float sum = 0.f, on_final = 0.f;
        for (int first = chunks - 1; first >= 0; first -= AHEAD) {
            float owed[AHEAD], on_state[AHEAD] = {};
            int documents[AHEAD];
            repeat<AHEAD>([&](int i) {
                i64 at = place(larger(first - i, 0));
                owed[i] = torques[at * ANGLES + m], documents[i] = steps[at].decays.document[CHUNK - 1];
                repeat<4 * HEAD_STRIPS>([&](int part) {
                    auto terms = load<2>(state_torques[at * HEAD_STRIPS + part / 4].terms[part % 4] + 2 * m);
                    on_state[i] += terms[0] + terms[1];
                });
            });
            repeat<AHEAD>([&](int i) {
                int chunk = first - i;
                if (chunk < 0) return;
                later[place(chunk) * ANGLES + m] = sum;
                if (documents[i]) sum = owed[i], on_final = 0.f;
                else if (chunk >= closing) sum = owed[i], on_final = d_final ? owed[i] + on_state[i] : 0.f;
                else sum = on_final - on_state[i];
            });
        }
        if (d_old) d_old->turn[m] = phases[place(0) * ANGLES + m] * Pair{0.f, sum};
    }
    __syncthreads();
    if (d_old && positions[sequence][0] < 0) copy_last(d_old, last_of(d_final, sequence, head));
}

LAUNCH(THREADS, 0)
