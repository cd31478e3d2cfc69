// out = weight * curve(x + plus) + bias for each head. A block takes one head.
#include "extras/pointwise_norm/curve.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
squash(Matrix<T> out, Matrix<In> x, Matrix<T> plus, Vector<float> weight, Vector<float> bias, Vector<float> alpha,
       Vector<float> shift, int heads) {
    Head head{int(blockIdx.x), heads};
    wait_for_inputs();

    Curve curve(alpha, shift);
    Row gain = Row::from(weight.data), offset = Row::from(bias.data), total = head.sum(x, plus);
    each([&](int i) { total[i] = fmaf(gain[i], curve.at(total[i]), offset[i]); });
    total.to(head.of(out));
}

LAUNCH(THREADS, 0)
