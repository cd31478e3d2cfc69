// What lies on either side of a lone token's product, with the bits of the kernels that it stands in for.
// Both parts read all they can when they are made, which is before wait_for_inputs.
#pragma once
#include "layers/filter.cuh"
#include "layers/row.cuh"

// gated_norm's if GATED, and `main` and `other` are then y and z; otherwise add_norm's, of the residual and the branch.
// Every block works it out for itself, and the first also writes it. Unless NORMED, `main` passes as it is.
struct NormBefore {
    Row gain, shift;

    NormBefore(Vector<float> weight, Vector<float> bias)
        : gain(Row::from(weight.data, NORMED)), shift(Row::from(bias.data, CENTER)) {}

    Row apply(Vector<T> normed, Vector<float> total, Vector<Main> main, Vector<T> other, float eps) {
        Row x = Row::from(main.data), second = Row::from(other.data, bool(other));
        if constexpr (!NORMED) return x;
        if constexpr (GATED) {
            x = gated_rms_norm<GATE_FIRST>(x, second, gain, eps).result;
        } else {
            if (other) each([&](int i) { x[i] += second[i]; });
            if (other && blockIdx.x == 0) x.to(total.data);
            x = layer_norm<CENTER>(x, gain, shift, eps).result;
        }
        if (blockIdx.x == 0) x.to(normed.data);
        return x;
    }
};

// A thread's one output: column `own` of its block's. With TAPS, a convolution takes `width` outputs from column `first`,
// and updates its state in place.
struct OutputAfter {
    int col, channel, position = -1;
    bool owns, convolves;
    float offset, *state;
    Filter<larger(TAPS, 1), 1> filter;

    OutputAfter(int own, int block_cols, Vector<float> bias, int n, Matrix<float> states, Matrix<float> conv_weight,
                Vector<float> conv_bias, Vector<int> positions, Vector<int> slots, int first, int width) {
        col = blockIdx.x * block_cols + own, channel = col - first;
        owns = own < block_cols && col < n, convolves = TAPS > 0 && owns && channel >= 0 && channel < width;
        offset = owns && bias ? bias[col] : 0.f;
        if (!convolves) return;
        filter.read(conv_weight, conv_bias, channel);
        position = __ldcg(positions.data);
        state = states[slot_of(slots, 0)] + channel;
        filter.recall(state, width);
    }

    void write(float sum, Vector<Out> out, Vector<T> convolved, int width) {
        if (owns) out[col] = narrow<Out>(sum + offset);
        if (!convolves) return;
        float result[1];
        filter.step(result, Packed<T, 1>{narrow<T>(sum + offset)}, position);
        convolved[channel] = narrow<T>(SILU ? silu(result[0]) : result[0]);
        if (position >= 0) filter.keep(state, width);
    }
};
