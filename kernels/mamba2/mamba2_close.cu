// out = Mamba-2's S with the open tokens added, by the plain recurrence. A thread takes one element.
#include "mamba2/open_chunk.cuh"

extern "C" __global__ void __launch_bounds__(256)
mamba2_close(Matrix<float> out, Matrix<float> states, Matrix<float> open_chunks, Vector<float> a_log, Matrix<int> positions,
             int sequences, int width) {
    auto [sequence, element] = vector_of_thread<1>(width);
    int channel = element / STATE, head = channel / HEAD_DIM, key = head / (HEADS / GROUPS) * STATE + element % STATE;
    wait_for_inputs();
    if (sequence >= sequences) return;

    float value = states[sequence][element], rate = -expf(a_log[head]);
    for (int t = 0, open = open_before(positions[sequence][0]); t < open; t++) {
        const float* token = open_chunks[sequence] + t * OPEN_WIDTH;
        float dt = token[OPEN_DT + head];
        value = fmaf(value, expf(dt * rate), dt * token[channel] * token[OPEN_B + key]);
    }
    out[sequence][element] = value;
}

LAUNCH(256, 0)
