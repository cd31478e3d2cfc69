// out = silu(conv(x) + bias). `initial` and `final` may be the same tensor, and either may be absent.
#include "layers/conv.cuh"

constexpr int AHEAD = smaller(SPAN, 8);  // tokens in flight

extern "C" __global__ void __launch_bounds__(THREADS)
conv(Matrix<T> out, Matrix<float> final, Matrix<float> initial, Matrix<T> x, Matrix<float> weight, Vector<float> bias,
     Matrix<int> all_positions, int batch, int length, int width) {
    Stretch own(length, width);
    Filter filter(weight, bias, own.col);
    wait_for_inputs();
    if (own.sequence >= batch) return;

    const int* positions = all_positions[own.sequence];
    UNROLL for (int k = 1; k < TAPS; k++) own.input(filter.window[k], own.start - TAPS + k, x, initial, width);

    float last[TAPS][VEC];
    bool keeps_state = final && own.start == 0;
    if (keeps_state) {
        int end = unpadded(positions, length);
        UNROLL for (int k = 0; k < PAST; k++) own.input(last[k], end - PAST + k, x, initial, width);
    }

    int end = smaller(own.start + SPAN, length);
    NO_UNROLL for (int first = own.start; first < end; first += AHEAD) {
        Packed<T, VEC> inputs[AHEAD];
        int position[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) {
            int t = smaller(first + j, end - 1);
            inputs[j] = load<VEC>(x[own.first_token + t] + own.col), position[j] = positions[t];
        }
        UNROLL for (int j = 0; j < AHEAD; j++) {
            float result[VEC];
            filter.step(result, inputs[j], position[j]);
            UNROLL for (int i = 0; i < VEC; i++) result[i] = SILU ? silu(result[i]) : result[i];
            if (first + j < end) store(out[own.first_token + first + j] + own.col, result);
        }
    }
    if (keeps_state) {
        UNROLL for (int k = 0; k < PAST; k++) store(final[own.sequence] + k * width + own.col, last[k]);
    }
}

LAUNCH(THREADS, 0)
