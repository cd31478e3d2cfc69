// out = Mamba-2's S with the pending tokens added, by the plain recurrence. Both come as they are saved.
// A thread takes one element.
#include "mamba2/pending.cuh"

extern "C" __global__ void __launch_bounds__(256)
mamba2_flush(Matrix<float> out, Matrix<float> states, Matrix<float> all_pending, Vector<float> a_log, Matrix<int> positions,
             int sequences, int width) {
    auto [sequence, element] = vector_of_thread<1>(width);
    int channel = element / STATE, head = channel / HEAD_DIM, key = head / (HEADS / GROUPS) * STATE + element % STATE;
    wait_for_inputs();
    if (sequence >= sequences) return;

    float value = states[sequence][element], rate = -expf(a_log[head]);
    for (int t = 0, pending = pending_before(positions[sequence][0]); t < pending; t++) {
        const float* token = all_pending[sequence] + t * SAVED_WIDTH;
        float dt = token[SAVED_DT + head];
        value = fmaf(value, expf(dt * rate), dt * token[channel] * token[SAVED_B + key]);
    }
    out[sequence][element] = value;
}

LAUNCH(256, 0)
