// d_sum = d_later + the norm's gradient, written in f32 for the residual and in T for the branch.
// The blocks take the rows in turn from the last, which are still in L2, and each leaves its part of the weight's and
// bias's gradients in `partials`.
// `out`, if present, gets add_norm's result again.
#include "layers/row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
add_norm_backward(Matrix<T> out, Matrix<float> d_sum, Matrix<T> d_branch, Matrix<float> partials, Matrix<T> d_out,
                  Matrix<float> d_later, Matrix<float> sum, Vector<float> weight, Vector<float> bias, float eps, int rows) {
    Row gain = Row::from(weight.data), shift = Row::from(bias.data, CENTER), d_gain, d_shift;
    wait_for_inputs();

    for (int row = rows - 1 - blockIdx.x; row >= 0; row -= gridDim.x) {
        Row x = Row::from(sum[row]), d = Row::from(d_out[row]), later = Row::from(d_later[row], bool(d_later));
        Norm norm = layer_norm<CENTER>(x, gain, shift, eps);
        if (out) norm.result.to(out[row]);
        each([&](int i) {
            d_gain[i] = fmaf(d[i], norm.unit[i], d_gain[i]);
            d_shift[i] += d[i];
            d[i] *= gain[i];
        });
        norm.backward(d);
        if constexpr (CENTER) center(d);
        each([&](int i) { d[i] += later[i]; });
        d.to(d_sum[row]);
        d.to(d_branch[row]);
    }
    d_gain.to(partials[blockIdx.x]);
    if constexpr (CENTER) d_shift.to(partials[blockIdx.x] + WIDTH);
}

LAUNCH(THREADS, 0)
