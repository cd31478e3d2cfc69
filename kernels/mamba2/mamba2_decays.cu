// The scan's decays and weights for one chunk and head: weight = dt, a = -dt exp(a_log).
// Given `all_pending`, a sequence's `span` rows are its pending tokens and then its `length` new ones.
// With `serving`, a chunk that is not full leaves the state as it was.
#include "mamba2/pending.cuh"
#include "mamba2/step_size.cuh"

extern "C" __global__ void __launch_bounds__(CHUNK)
mamba2_decays(Vector<Decays> all_decays, Matrix<T> raw_dt, Vector<float> dt_bias, Vector<float> a_log, Matrix<int> positions,
              int length, float dt_min, float dt_max, Matrix<float> all_pending, Vector<int> slots, int span, int serving) {
    int head = blockIdx.x % HEADS, chunk = blockIdx.x / HEADS, chunks = ceil_div(span, CHUNK), sequence = chunk / chunks;
    Decays& decays = all_decays[blockIdx.x];
    wait_for_inputs();

    int pending = all_pending ? pending_before(positions[sequence][0]) : 0, start = chunk % chunks * CHUNK - pending;
    auto position_at = [&](int t) { return t < length ? positions[sequence][larger(t, 0)] + smaller(t, 0) : -1; };
    int t = start + threadIdx.x, position = position_at(t);
    bool stays_pending = serving && position_at(start + CHUNK - 1) < 0;
    float raw = t >= 0 && t < length ? widen(raw_dt[i64(sequence) * length + t][head]) : 0.f;
    float dt = position >= 0 ? step_size(raw + dt_bias[head], dt_min, dt_max) : 0.f;
    if (t < 0) dt = pending_dt(all_pending[slot_of(slots, sequence)], head)[threadIdx.x];

    write_decays(decays, position == 0 ? 0.f : dt * -expf(a_log[head]), dt, position == 0 && t >= 0);
    if (stays_pending) decays.to_end[threadIdx.x] = 0.f;
    if (stays_pending && threadIdx.x == CHUNK - 1) decays.from_start[CHUNK - 1] = 1.f;
}

LAUNCH(CHUNK, 0)
