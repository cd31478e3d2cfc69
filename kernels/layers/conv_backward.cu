// The convolution's gradients. An input's gradient is complete PAST tokens later, so a thread runs
// that far beyond its span. Each span leaves a row of `partials`: the taps' gradients, then the bias's.
// `d_final` and `d_initial` are the state's gradients, two different tensors; either may be absent.
#include "layers/conv.cuh"

constexpr int AHEAD = 8;  // tokens in flight

extern "C" __global__ void __launch_bounds__(THREADS)
conv_backward(Matrix<T> dx, Matrix<float> d_initial, Matrix<float> partials, Matrix<T> d_out, Matrix<float> d_final,
              Matrix<float> initial, Matrix<T> x, Matrix<float> weight, Vector<float> bias, Matrix<int> all_positions, int batch,
              int length, int width) {
    Stretch own(length, width);
    Filter<TAPS, VEC> filter;
    filter.read(weight, bias, own.col);
    wait_for_inputs();
    if (own.sequence >= batch) return;

    const int* positions = all_positions[own.sequence];
    UNROLL for (int k = 1; k < TAPS; k++) own.input(filter.window[k], own.start - TAPS + k, x, initial[own.sequence], width);
    int end = smaller(own.start + SPAN, length), first_kept = CARRIED ? unpadded(positions, length) - PAST : 0;

    auto finish = [&](int t, float (&gradient)[VEC]) {
        if (CARRIED && d_final && t >= first_kept && t < first_kept + PAST) {
            auto later = load<VEC>(d_final[own.sequence] + (t - first_kept) * width + own.col);
            UNROLL for (int i = 0; i < VEC; i++) gradient[i] += later[i];
        }
        if (t >= own.start && t < end) store(dx[own.first_token + t] + own.col, gradient);
        if (CARRIED && d_initial && t < 0) store(d_initial[own.sequence] + (t + PAST) * width + own.col, gradient);
    };

    float d_window[TAPS][VEC] = {}, d_taps[TAPS][VEC] = {}, d_bias[VEC] = {};
    int count = smaller(end + PAST, length) - own.start;
    Reader<T, VEC, AHEAD> inputs(x[own.first_token + own.start] + own.col, x.stride, count);
    Reader<T, VEC, AHEAD> d_outputs(d_out[own.first_token + own.start] + own.col, d_out.stride, count);
    Reader<int, 1, AHEAD> places(positions + own.start, 1, count);
    NO_UNROLL for (int first = own.start; first < end + PAST; first += AHEAD) {
        inputs.advance(), d_outputs.advance(), places.advance();
        UNROLL for (int j = 0; j < AHEAD; j++) {
            int t = first + j, reach = t < length ? places.now[j].items[0] : -1, own_reach = t < end ? reach : -1;
            float before[VEC];
            filter.step(before, inputs.now[j], reach);
            UNROLL for (int i = 0; i < VEC; i++) {
                float d = SILU ? d_outputs.now[j][i] * silu_slope(before[i]) : d_outputs.now[j][i];
                if (own_reach >= 0) d_bias[i] += d;
                UNROLL for (int k = 0; k < TAPS; k++) {
                    d_window[k][i] = k < PAST ? d_window[k + 1][i] : 0.f;
                    if (filter.sees(k, reach)) d_window[k][i] = fmaf(filter.taps[k][i], d, d_window[k][i]);
                    if (filter.sees(k, own_reach)) d_taps[k][i] = fmaf(filter.window[k][i], d, d_taps[k][i]);
                }
            }
            finish(t - PAST, d_window[0]);
        }
    }

    float* row = partials[vector_of_thread<VEC>(width).row];
    UNROLL for (int piece = 0; piece < TAPS; piece++) {
        float part[VEC];  // the weight's own layout: a channel's taps lie together
        UNROLL for (int i = 0; i < VEC; i++) part[i] = d_taps[(piece * VEC + i) % TAPS][(piece * VEC + i) / TAPS];
        store(row + own.col * TAPS + piece * VEC, part);
    }
    store(row + width * TAPS + own.col, d_bias);
}

LAUNCH(THREADS, 0)
