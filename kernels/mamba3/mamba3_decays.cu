// For one chunk and head: its Steps, and how far each pair turns from the start of the chunk, or of the last
// document in it, to the end. A thread takes one row of the scan.
#include "mamba3/mamba3.cuh"

extern "C" __global__ void __launch_bounds__(CHUNK)
mamba3_decays(Vector<Steps> all_steps, Vector<Pair> sweeps, Matrix<T> inputs, Matrix<float> rates, Vector<float> dt_bias,
              Matrix<int> positions, int length, float a_floor) {
    __shared__ float dts[SPAN];
    __shared__ bool starts[SPAN];
    Span span(blockIdx.x / HEADS, length);
    Steps& steps = all_steps[blockIdx.x];
    int head = blockIdx.x % HEADS, i = threadIdx.x / ROWS, t = span.start + i;
    bool leads = threadIdx.x % ROWS == 0;
    wait_for_inputs();

    int position = t < length ? positions[span.sequence][t] : -1;
    bool continued = t + 1 < length && positions[span.sequence][t + 1] > 0;
    Step step(position >= 0 ? inputs[span.first_token + i] : nullptr, head, dt_bias[head], a_floor);
    bool next_is_here = lane_id() < 32 - ROWS;  // in this warp, which is quicker to ask than memory
    Step next(continued && !next_is_here ? inputs[span.first_token + i + 1] : nullptr, head, dt_bias[head], a_floor);
    float next_dt = shuffle(step.dt, lane_id() + ROWS), next_lambda = shuffle(step.lambda, lane_id() + ROWS);
    if (next_is_here) next.dt = next_dt, next.lambda = next_lambda;
    steps.own[threadIdx.x] = step.own(), steps.dt[threadIdx.x] = step.dt;
    if (leads) dts[i] = step.dt, starts[i] = position == 0;
    float weight = continued ? next.previous_weight(step.own()) : 0.f;
    write_decays(steps.decays, leads ? step.log_decay() : 0.f, weight, leads && position == 0);
    __syncthreads();

    int first = 0, end = SPAN;
    bool has_starts = steps.decays.document[CHUNK - 1] > 0;
    for (int j = 0; has_starts && j < SPAN; j++) {
        if (starts[j] && j <= i) first = j;
        if (starts[j] && j > i) end = smaller(end, j);
    }
    steps.reach[threadIdx.x] = {u8(i), u8(i - first), u8(end - 1 - i)};

    for (int m = threadIdx.x; m < ANGLES; m += CHUNK) {
        float angle = 0.f;
        _Pragma("unroll 16") for (int j = 0; j < span.count; j++)
            angle = wrap(fmaf(rates[span.first_token + j][m], dts[j], starts[j] ? 0.f : angle));
        sweeps[i64(blockIdx.x) * ANGLES + m] = rotation(angle);
    }
}

LAUNCH(CHUNK, 0)
