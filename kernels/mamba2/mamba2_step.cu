// One token of the recurrence:  S = exp(-dt exp(a_log)) S + dt x b^T,  y = S c + skip x.
// Eight lanes share a row of S, VEC values at a time. `initial` and `final` may be the same tensor.
// Constants: T, VEC, HEADS, HEAD_DIM, GROUPS, STATE.
#include "mamba2/step_size.cuh"

constexpr int THREADS = 128, LANES = 8, CHANNELS = HEADS * HEAD_DIM, PIECES = ceil_div(STATE, LANES * VEC);

extern "C" __global__ void __launch_bounds__(THREADS)
mamba2_step(Matrix<T> y, Matrix<float> final, Matrix<float> initial, Matrix<T> x, Matrix<T> b, Matrix<T> c, Matrix<T> raw_dt,
            Vector<float> dt_bias, Vector<float> a_log, Vector<float> skip, Matrix<int> positions, float dt_min, float dt_max) {
    constexpr int BLOCKS = ceil_div(CHANNELS, THREADS / LANES);
    int sequence = blockIdx.x / BLOCKS, wanted = blockIdx.x % BLOCKS * (THREADS / LANES) + threadIdx.x / LANES;
    int channel = smaller(wanted, CHANNELS - 1), head = channel / HEAD_DIM, keys = head / (HEADS / GROUPS) * STATE;
    auto column = [&](int piece) { return int(piece * LANES + threadIdx.x % LANES) * VEC; };
    auto inside = [&](int piece) { return wanted < CHANNELS && column(piece) < STATE; };
    const float* old_row = initial[sequence] + i64(channel) * STATE;
    float bias = dt_bias[head], rate = -expf(a_log[head]), through = skip[head];
    UNROLL for (int i = 0; i < PIECES; i++)
        if (inside(i)) prefetch(old_row + column(i));
    wait_for_inputs();

    Packed<float, VEC> old[PIECES];
    Packed<T, VEC> key[PIECES], query[PIECES];
    UNROLL for (int i = 0; i < PIECES; i++) {
        old[i] = load<VEC>(old_row + column(i), inside(i));
        key[i] = load<VEC>(b[sequence] + keys + column(i), inside(i));
        query[i] = load<VEC>(c[sequence] + keys + column(i), inside(i));
    }
    int position = positions[sequence][0];
    float input = widen(x[sequence][channel]), dt = step_size(widen(raw_dt[sequence][head]) + bias, dt_min, dt_max);
    if (position < 0) dt = 0.f;
    float decay = fast_exp(dt * rate), written = dt * input, sum = 0.f;

    UNROLL for (int i = 0; i < PIECES; i++) {
        float state[VEC];
        UNROLL for (int j = 0; j < VEC; j++) {
            state[j] = fmaf(written, key[i][j], position == 0 ? 0.f : decay * old[i][j]);
            sum = fmaf(state[j], query[i][j], sum);
        }
        if (inside(i)) store(final[sequence] + i64(channel) * STATE + column(i), state);
    }
    sum = warp_sum<LANES>(sum);
    if (wanted < CHANNELS && threadIdx.x % LANES == 0) y[sequence][channel] = narrow<T>(fmaf(through, input, sum));
}

LAUNCH(THREADS, 0)
