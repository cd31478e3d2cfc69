// The gradients of raw_dt, a and trap for one chunk and head, and of dt_bias in the chunk's row of `partials`.
// The scan's gradients for a head come in `parts` pieces. A token's first row does its work.
#include "mamba3/mamba3.cuh"

constexpr int VEC = ANGLES % 4 ? 1 : 4;

extern "C" __global__ void __launch_bounds__(CHUNK)
mamba3_decays_backward(Matrix<T> d_inputs, Matrix<float> partials, Matrix<float> d_initial, Matrix<float> d_final,
                       Vector<DecayGradients> d_decays, Vector<Pace> d_paces, Vector<float> later, Vector<Decays> all_decays,
                       Matrix<T> inputs, Matrix<float> rates, Vector<float> dt_bias, Matrix<int> all_positions, int length,
                       int parts, float a_floor) {
    Span span(blockIdx.x / HEADS, length);
    int head = blockIdx.x % HEADS, i = threadIdx.x / ROWS, t = span.start + i;
    i64 place = blockIdx.x, token = span.first_token + i;
    bool leads = threadIdx.x % ROWS == 0 && t < length;
    const int* positions = all_positions[span.sequence];
    const Decays& decays = all_decays[place];
    auto d_weight_of = [&](int j) {  // token j may be the first of the next chunk
        const DecayGradients* pieces = d_decays + (place + j / SPAN * HEADS) * parts;
        float sum = 0.f;
        for (int part = 0; part < parts; part++) repeat<RANK>([&](int r) { sum += pieces[part].weight[j % SPAN * ROWS + r]; });
        return sum;
    };
    wait_for_inputs();

    int position = leads ? positions[t] : -1;
    float d_log_decay = read_gradients(decays, d_decays + place * parts, parts, position == 0).log_decay;
    float d_raw_dt = 0.f, da = 0.f, d_trap = 0.f;
    if (position >= 0) {
        Step step(inputs[token], head, dt_bias[head], a_floor);
        Pace d = d_paces[place * SPAN + i];
        if (t + 1 < length && positions[t + 1] > 0)
            d.own = fmaf(d_weight_of(i + 1), Step(inputs[token + 1], head, dt_bias[head], a_floor).decay(), d.own);
        if (d_final && is_last(positions, t, length)) d.own += last_of(d_final, span.sequence, head)->own;

        if (decays.document[threadIdx.x] == decays.document[CHUNK - 1]) {
            _Pragma("unroll 8") for (int m = 0; m < ANGLES; m += VEC) {
                auto rate = load<VEC>(rates[token] + m), d_angle = load<VEC>(later + (place * ANGLES + m));
                repeat<VEC>([&](int j) { d.dt = fmaf(d_angle[j] * TURN, rate[j], d.dt); });
            }
        }

        // weight = decay (previous own + dt - own)
        float d_weight = position > 0 ? d_weight_of(i) : 0.f, d_sum = d_weight * step.decay();
        if (t == 0 && d_initial) last_of(d_initial, span.sequence, head)->own = d_sum;
        d_log_decay = fmaf(d_weight, decays.weight[threadIdx.x], d_log_decay);
        d.own -= d_sum;
        d_raw_dt = (d.dt + d_sum + d.own * step.lambda - d_log_decay * step.rate) * sigmoid(step.biased);
        da = -d_log_decay * step.dt * step.rate_slope;
        d_trap = d.own * step.own() * (1.f - step.lambda);
    }
    if (leads) {
        d_inputs[token][DT_AT + head] = narrow<T>(d_raw_dt);
        d_inputs[token][A_AT + head] = narrow<T>(da);
        d_inputs[token][TRAP_AT + head] = narrow<T>(d_trap);
    }
    float d_bias = block_sum<CHUNK>(d_raw_dt);
    if (threadIdx.x == 0) partials[blockIdx.x / HEADS][head] = d_bias;
}

LAUNCH(CHUNK, 0)
