// A block takes one group of channels, and rows in turn with the others as in add_norm_backward.
// It leaves its part of the weight's gradient in `partials`.
// `out`, if present, gets gated_norm's result again.
#include "layers/row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
gated_norm_backward(Matrix<T> out, Matrix<T> dy, Matrix<T> dz, Matrix<float> partials, Matrix<T> d_out, Matrix<T> y,
                    Matrix<T> z, Vector<float> weight, float eps, int groups, int rows) {
    int part = blockIdx.x / groups, parts = gridDim.x / groups, first = blockIdx.x % groups * WIDTH;
    Row gain = Row::from(weight + first), d_gain;
    wait_for_inputs();

    for (int row = rows - 1 - part; row >= 0; row -= parts) {
        Row value = Row::from(y[row] + first), gate = Row::from(z[row] + first), d = Row::from(d_out[row] + first);
        if (int next = row - parts; next >= 0)
            Row::expect(y[next] + first), Row::expect(z[next] + first), Row::expect(d_out[next] + first);
        Norm norm = gated_rms_norm<GATE_FIRST>(value, gate, gain, eps);
        if (out) norm.result.to(out[row] + first);
        Row d_gate;
        each([&](int i) {
            if constexpr (!GATE_FIRST) {
                d_gate[i] = d[i] * norm.unit[i] * gain[i] * silu_slope(gate[i]);
                d[i] *= silu(gate[i]);
            }
            d_gain[i] = fmaf(d[i], norm.unit[i], d_gain[i]);
            d[i] *= gain[i];
        });
        norm.backward(d);
        if constexpr (GATE_FIRST) {
            each([&](int i) {
                d_gate[i] = d[i] * value[i] * silu_slope(gate[i]);
                d[i] *= silu(gate[i]);
            });
        }
        d.to(dy[row] + first);
        d_gate.to(dz[row] + first);
    }
    d_gain.to(partials[part] + first);
}

LAUNCH(THREADS, 0)
