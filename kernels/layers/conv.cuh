// The depthwise causal convolution. A thread slides along SPAN tokens of VEC channels.
// Its state is the last TAPS - 1 inputs, oldest first; positions say which of them a token may see.
// Constants: T, VEC, TAPS, SPAN, SILU.
#pragma once
#include "lib/common.cuh"

constexpr int THREADS = 128, PAST = TAPS - 1;
static_assert(SPAN >= PAST, "only a row's first thread may read the initial state");

struct Stretch {
    int sequence, start, col;
    i64 first_token;  // of the sequence

    Stretch(int length, int width) {
        Cell cell = vector_of_thread<VEC>(width);
        int spans = ceil_div(length, SPAN);
        sequence = int(cell.row) / spans, start = int(cell.row) % spans * SPAN, col = cell.col;
        first_token = i64(sequence) * length;
    }

    // Input t of the sequence; negative ones come from the state.
    void input(float (&out)[VEC], int t, Matrix<T> x, Matrix<float> initial, int width) const {
        auto token = load<VEC>(x[first_token + t] + col, t >= 0);
        auto kept = load<VEC>(initial[sequence] + (t + PAST) * width + col, t < 0 && initial);
        UNROLL for (int i = 0; i < VEC; i++) out[i] = t >= 0 ? token[i] : kept[i];
    }
};

struct Filter {
    float taps[TAPS][VEC], bias[VEC], window[TAPS][VEC];  // window[PAST] is the current input

    Filter(Matrix<float> weight, Vector<float> biases, int col) {
        UNROLL for (int i = 0; i < VEC; i++) {
            UNROLL for (int k = 0; k < TAPS; k++) taps[k][i] = weight[col + i][k];
            bias[i] = biases ? biases[col + i] : 0.f;
        }
    }

    static bool sees(int k, int position) { return PAST - k <= position; }

    // Takes the next input and gives the output before its activation.
    void step(float (&out)[VEC], Packed<T, VEC> input, int position) {
        UNROLL for (int i = 0; i < VEC; i++) {
            UNROLL for (int k = 0; k < PAST; k++) window[k][i] = window[k + 1][i];
            window[PAST][i] = input[i];
            out[i] = bias[i];
            UNROLL for (int k = 0; k < TAPS; k++)
                if (sees(k, position)) out[i] = fmaf(taps[k][i], window[k][i], out[i]);
        }
    }
};

// The tokens of a row that come before its padding.
inline int unpadded(const int* positions, int length) {
    if (positions[length - 1] >= 0) return length;
    int low = 0, high = length - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (positions[middle] >= 0) low = middle + 1;
        else high = middle;
    }
    return low;
}
