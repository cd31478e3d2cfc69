// The gradient of x + plus in norm_heads.
// A block takes `share` of all `count` heads, and leaves its part of the weight's and bias's gradients in `partials`.
#include "extras/bitnet/head.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
norm_heads_backward(Matrix<In> dx, Matrix<float> partials, Matrix<T> d_out, Matrix<In> x, Matrix<T> plus, Vector<float> weight,
                    float eps, int heads, int count, int share) {
    Row gain = Row::from(weight.data), d_gain, d_shift;
    wait_for_inputs();

    for (Head head{int(blockIdx.x) * share, heads}; head.number < smaller(count, (blockIdx.x + 1) * share); head.number++) {
        Row total = head.sum(x, plus), d = Row::from(head.of(d_out));
        if constexpr (CENTER) center(total);
        Norm norm(total, eps);
        each([&](int i) { d_gain[i] = fmaf(d[i], norm.unit[i], d_gain[i]), d_shift[i] += d[i], d[i] *= gain[i]; });
        norm.backward(d);
        if constexpr (CENTER) center(d);
        d.to(head.of(dx));
    }
    d_gain.to(partials[blockIdx.x]);
    if constexpr (CENTER) d_shift.to(partials[blockIdx.x] + WIDTH);
}

LAUNCH(THREADS, 0)
