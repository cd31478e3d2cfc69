// For one chunk and head: the scan's decays and weights, each token's pace, and how far each pair turns
// from the start of the chunk, or of the last document in it, to the end. A thread takes one row of the scan.
#include "mamba3/mamba3.cuh"

extern "C" __global__ void __launch_bounds__(CHUNK)
mamba3_decays(Vector<Decays> decays, Vector<Pace> paces, Vector<Pair> sweeps, Matrix<float> initial, Matrix<T> inputs,
              Matrix<float> rates, Vector<float> dt_bias, Matrix<int> positions, int length, float a_floor) {
    __shared__ float dts[SPAN];
    __shared__ bool starts[SPAN];
    Span span(blockIdx.x / HEADS, length);
    int head = blockIdx.x % HEADS, i = threadIdx.x / ROWS, t = span.start + i;
    bool leads = threadIdx.x % ROWS == 0;
    wait_for_inputs();

    int position = t < length ? positions[span.sequence][t] : -1;
    Step step(position >= 0 ? inputs[span.first_token + i] : nullptr, head, dt_bias[head], a_floor);
    Step previous(position > 0 && t > 0 ? inputs[span.first_token + i - 1] : nullptr, head, dt_bias[head], a_floor);
    float previous_own = t == 0 && initial ? last_of(initial, span.sequence, head)->own : previous.own();
    if (leads) {
        paces[i64(blockIdx.x) * SPAN + i] = {step.dt, step.own()};
        dts[i] = step.dt, starts[i] = position == 0;
    }
    float weight = position > 0 ? step.weight(previous_own) : 0.f;
    write_decays(decays[blockIdx.x], leads ? step.log_decay() : 0.f, weight, leads && position == 0);
    __syncthreads();

    for (int m = threadIdx.x; m < ANGLES; m += CHUNK) {
        float angle = 0.f;
        _Pragma("unroll 16") for (int j = 0; j < span.count; j++)
            angle = wrap(fmaf(rates[span.first_token + j][m], dts[j], starts[j] ? 0.f : angle));
        sweeps[i64(blockIdx.x) * ANGLES + m] = rotation(angle);
    }
}

LAUNCH(CHUNK, 0)
