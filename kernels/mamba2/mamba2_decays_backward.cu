// The gradient of dt's input for one chunk and head, and that chunk's row of `partials`:
// the gradients of dt_bias, a_log and skip, side by side. A head's gradients come in `parts` pieces.
#include "mamba2/step_size.cuh"
#include "ssd/decays.cuh"

extern "C" __global__ void __launch_bounds__(CHUNK)
mamba2_decays_backward(Matrix<T> d_raw_dt, Matrix<float> partials, Vector<DecayGradients> d_decays, Vector<Decays> decays,
                       Matrix<T> raw_dt, Vector<float> dt_bias, Vector<float> a_log, Matrix<int> positions, int length,
                       float dt_min, float dt_max, int heads, int parts) {
    int head = blockIdx.x % heads, chunk = blockIdx.x / heads, chunks = ceil_div(length, CHUNK);
    int sequence = chunk / chunks, t = chunk % chunks * CHUNK + threadIdx.x;
    i64 token = i64(sequence) * length + t;
    wait_for_inputs();

    int position = t < length ? positions[sequence][t] : -1;
    float biased = t < length ? widen(raw_dt[token][head]) + dt_bias[head] : 0.f;
    float dt = decays[blockIdx.x].weight[threadIdx.x], rate = -expf(a_log[head]);
    TokenGradients d = read_gradients(decays[blockIdx.x], d_decays + i64(blockIdx.x) * parts, parts, position == 0);

    bool moves = position >= 0 && dt > dt_min && dt < dt_max;
    float d_biased = moves ? fmaf(d.log_decay, rate, d.weight) * sigmoid(biased) : 0.f;
    if (t < length) d_raw_dt[token][head] = narrow<T>(d_biased);

    float d_bias = block_sum<CHUNK>(d_biased), d_a_log = block_sum<CHUNK>(d.log_decay * rate * dt);
    if (threadIdx.x == 0) {
        partials[chunk][head] = d_bias;
        partials[chunk][heads + head] = d_a_log;
        partials[chunk][2 * heads + head] = d.skip;
    }
}

LAUNCH(CHUNK, 0)
