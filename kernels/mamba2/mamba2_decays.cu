// The scan's decays and weights for one chunk and head: weight = dt, a = -dt exp(a_log).
#include "mamba2/step_size.cuh"
#include "ssd/decays.cuh"

extern "C" __global__ void __launch_bounds__(CHUNK)
mamba2_decays(Vector<Decays> decays, Matrix<T> raw_dt, Vector<float> dt_bias, Vector<float> a_log, Matrix<int> positions,
              int length, int heads, float dt_min, float dt_max) {
    int head = blockIdx.x % heads, chunk = blockIdx.x / heads, chunks = ceil_div(length, CHUNK);
    int sequence = chunk / chunks, t = chunk % chunks * CHUNK + threadIdx.x;
    wait_for_inputs();

    int position = t < length ? positions[sequence][t] : -1;
    float raw = t < length ? widen(raw_dt[i64(sequence) * length + t][head]) : 0.f;
    float dt = position >= 0 ? step_size(raw + dt_bias[head], dt_min, dt_max) : 0.f;
    write_decays(decays[blockIdx.x], -dt * expf(a_log[head]), dt, position == 0);
}

LAUNCH(CHUNK, 0)
