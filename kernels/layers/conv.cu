// out = silu(conv(x) + bias). `initial` and `final` may be the same tensor, and either may be absent.
#include "layers/conv.cuh"

constexpr int AHEAD = 8;  // tokens that a thread has in flight

extern "C" __global__ void __launch_bounds__(THREADS)
conv(Matrix<T> out, Matrix<float> final, Matrix<float> initial, Matrix<T> x, Matrix<float> weight, Vector<float> bias,
     Matrix<int> all_positions, Vector<int> slots, int batch, int length, int width) {
    Stretch own(length, width);
    Filter<TAPS, VEC> filter;
    filter.read(weight, bias, own.col);
    wait_for_inputs();
    if (own.sequence >= batch) return;

    const int* positions = all_positions[own.sequence];
    int slot = slot_of(slots, own.sequence);
    UNROLL for (int k = 1; k < TAPS; k++) own.input(filter.window[k], own.start - TAPS + k, x, initial[slot], width);

    int count = smaller(SPAN, length - own.start);
    Reader<T, VEC, AHEAD> inputs(x[own.first_token + own.start] + own.col, x.stride, count);
    Reader<int, 1, AHEAD> places(positions + own.start, 1, count);
    if (final && own.start == 0) {
        float last[TAPS][VEC];
        int end = unpadded(positions, length);
        UNROLL for (int k = 0; k < PAST; k++) own.input(last[k], end - PAST + k, x, initial[slot], width);
        UNROLL for (int k = 0; k < PAST; k++) store(final[slot] + k * width + own.col, last[k]);
    }

    T* target = out[own.first_token + own.start] + own.col;
    NO_UNROLL for (; count > 0; count -= AHEAD) {
        inputs.advance(), places.advance();
        UNROLL for (int j = 0; j < AHEAD; j++, target += out.stride) {
            float result[VEC];
            filter.step(result, inputs.now[j], places.now[j].items[0]);
            UNROLL for (int i = 0; i < VEC; i++) result[i] = SILU ? silu(result[i]) : result[i];
            if (j < count) store(target, result);
        }
    }
}

LAUNCH(THREADS, 0)
