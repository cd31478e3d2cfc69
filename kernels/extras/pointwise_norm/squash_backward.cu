// The gradient of x + plus in squash. A block takes `share` of all `count` heads. It leaves its part of the weight's and
// the bias's gradients in its row of `columns`, and of alpha's and the shift's in its row of `scalars`.
#include "extras/pointwise_norm/curve.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
squash_backward(Matrix<In> dx, Matrix<float> columns, Matrix<float> scalars, Matrix<T> d_out, Matrix<In> x, Matrix<T> plus,
                Vector<float> weight, Vector<float> alpha, Vector<float> shift, int heads, int count, int share) {
    wait_for_inputs();

    Curve curve(alpha, shift);
    Row gain = Row::from(weight.data), d_gain, d_bias;
    float d_alpha = 0.f, d_shift = 0.f;
    for (Head head{int(blockIdx.x) * share, heads}; head.number < smaller(count, (blockIdx.x + 1) * share); head.number++) {
        Row total = head.sum(x, plus), d = Row::from(head.of(d_out));
        each([&](int i) {
            float value = curve.at(total[i]), dz = d[i] * gain[i] * curve.slope(total[i], value);
            d_gain[i] = fmaf(d[i], value, d_gain[i]), d_bias[i] += d[i];
            d_alpha = fmaf(dz, total[i], d_alpha), d_shift += dz;
            d[i] = dz * curve.alpha;
        });
        d.to(head.of(dx));
    }
    d_gain.to(columns[blockIdx.x]);
    d_bias.to(columns[blockIdx.x] + WIDTH);
    d_alpha = block_sum<THREADS>(d_alpha);
    d_shift = block_sum<THREADS>(d_shift);
    if (threadIdx.x == 0) scalars[blockIdx.x][0] = d_alpha, scalars[blockIdx.x][1] = d_shift;
}

LAUNCH(THREADS, 0)
