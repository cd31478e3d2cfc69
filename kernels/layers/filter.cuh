// A causal filter of LENGTH taps on each of N neighbouring channels, fed one token at a time.
#pragma once
#include "lib/common.cuh"

template <int LENGTH, int N> struct Filter {
    float taps[LENGTH][N], bias[N], window[LENGTH][N];  // the window ends with the current input

    void read(Matrix<float> weight, Vector<float> biases, int col) {
        UNROLL for (int piece = 0; piece < LENGTH; piece++) {
            auto values = load<N>(weight[col] + piece * N);  // a channel's taps lie together
            UNROLL for (int i = 0; i < N; i++) taps[(piece * N + i) % LENGTH][(piece * N + i) / LENGTH] = values[i];
        }
        auto values = load<N>(biases + col, bool(biases));
        UNROLL for (int i = 0; i < N; i++) bias[i] = values[i];
    }

    // A state holds the last inputs, oldest first and `width` apart. `recall` may come before wait_for_inputs.
    void recall(const float* state, int width) {
        UNROLL for (int k = 1; k < LENGTH; k++) {
            UNROLL for (int i = 0; i < N; i++) window[k][i] = __ldcg(state + (k - 1) * width + i);
        }
    }

    void keep(float* state, int width) const {
        UNROLL for (int k = 1; k < LENGTH; k++) store(state + (k - 1) * width, window[k]);
    }

    static bool sees(int k, int position) { return LENGTH - 1 - k <= position; }

    // Takes the next input and gives the output before its activation.
    void step(float (&out)[N], Packed<T, N> input, int position) {
        UNROLL for (int i = 0; i < N; i++) {
            UNROLL for (int k = 1; k < LENGTH; k++) window[k - 1][i] = window[k][i];
            window[LENGTH - 1][i] = input[i];
            out[i] = bias[i];
            UNROLL for (int k = 0; k < LENGTH; k++)
                if (sees(k, position)) out[i] = fmaf(taps[k][i], window[k][i], out[i]);
        }
    }
};
