// The gradients of raw_dt, a and trap for one chunk and head, and that chunk's row of `partials`: the gradients of
// dt_bias and skip. The scan's gradients for a head come in `parts` pieces. A token's first row does its work.
#include "mamba3/mamba3.cuh"

constexpr int VEC = ANGLES % 4 ? 1 : 4;

// The rates of this thread's token, times the angles' gradients at the chunk's end. Eight lanes read each token.
inline float later_part(Matrix<float> rates, const Span& span, const float* d_angles) {
    float sums[8] = {};
    for (int m = lane_id() % 8 * VEC; m < ANGLES; m += 8 * VEC) {
        auto d_angle = load<VEC>(d_angles + m);
        repeat<8 / ROWS>([&](int i) {
            int token = threadIdx.x / 8 * 8 / ROWS + i;
            auto rate = load<VEC>(rates[span.first_token + token] + m, token < span.count);
            repeat<VEC>([&](int j) { sums[i * ROWS] = fmaf(d_angle[j], rate[j], sums[i * ROWS]); });
        });
    }
    return scatter_sums<8>(sums);
}

extern "C" __global__ void __launch_bounds__(CHUNK)
mamba3_decays_backward(Matrix<T> d_inputs, Matrix<float> partials, Matrix<float> d_initial, Matrix<float> d_final,
                       Vector<DecayGradients> d_decays, Vector<float> d_owns, Vector<float> d_dts, Vector<float> later,
                       Vector<Steps> all_steps, Matrix<T> inputs, Matrix<float> rates, Vector<float> dt_bias,
                       Matrix<int> all_positions, int length, float a_floor, int parts) {
    Span span(blockIdx.x / HEADS, length);
    int head = blockIdx.x % HEADS, row = threadIdx.x, t = span.start + row / ROWS;
    i64 place = blockIdx.x, token = span.first_token + row / ROWS;
    bool leads = row % ROWS == 0 && t < length;
    const int* positions = all_positions[span.sequence];
    const Steps& steps = all_steps[place];
    auto over_ranks = [&](auto value) {
        float sum = 0.f;
        for (int part = 0; part < parts; part++) repeat<RANK>([&](int r) { sum += value(part, r); });
        return sum;
    };
    auto d_weight = [&](i64 at, int first) {
        return over_ranks([&](int part, int r) { return d_decays[at * parts + part].weight[first + r]; });
    };
    wait_for_inputs();

    int position = leads ? positions[t] : -1;
    TokenGradients d = read_gradients(steps.decays, d_decays + place * parts, parts, position == 0);
    float later_dt = later_part(rates, span, later + place * ANGLES), d_raw_dt = 0.f, da = 0.f, d_trap = 0.f;
    if (position >= 0) {
        float d_own = over_ranks([&](int part, int r) { return d_owns[(place * parts + part) * CHUNK + row + r]; });
        if (t + 1 < length && positions[t + 1] > 0) d_own += d_weight(place, row);
        if (d_final && is_last(positions, t, length)) d_own += last_of(d_final, span.sequence, head)->own;

        float d_dt = d_dts[place * CHUNK + row];
        if (steps.reaches_end(row)) d_dt = fmaf(later_dt, TURN, d_dt);

        // The previous token's weight has a part of dt - own. That token may be in an earlier chunk, or pass.
        float d_previous = 0.f;
        if (position > 0 && t > 0) d_previous = row ? d_weight(place, row - ROWS) : d_weight(place - HEADS, CHUNK - ROWS);
        if (t == 0 && d_initial) d_previous = last_of(d_initial, span.sequence, head)->own;
        d_own -= d_previous;

        Step step(inputs[token], head, dt_bias[head], a_floor);
        d_raw_dt = (d_dt + d_previous + d_own * step.lambda - d.log_decay * step.rate) * sigmoid(step.biased);
        da = -d.log_decay * step.dt * step.rate_slope;
        d_trap = d_own * step.own() * (1.f - step.lambda);
    }
    if (leads) {
        d_inputs[token][DT_AT + head] = narrow<T>(d_raw_dt);
        d_inputs[token][A_AT + head] = narrow<T>(da);
        d_inputs[token][TRAP_AT + head] = narrow<T>(d_trap);
    }
    float d_bias = block_sum<CHUNK>(d_raw_dt);
    if (row == 0) partials[blockIdx.x / HEADS][head] = d_bias, partials[blockIdx.x / HEADS][HEADS + head] = d.skip;
}

LAUNCH(CHUNK, 0)
