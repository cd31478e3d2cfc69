// out = rms(x + plus) * weight for each head, or LayerNorm with a bias if CENTER. A block takes one head.
#include "extras/bitnet/head.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
norm_heads(Matrix<T> out, Matrix<In> x, Matrix<T> plus, Vector<float> weight, Vector<float> bias, float eps, int heads) {
    Head head{int(blockIdx.x), heads};
    Row gain = Row::from(weight.data), shift = Row::from(bias.data, CENTER);
    wait_for_inputs();

    layer_norm<CENTER>(head.sum(x, plus), gain, shift, eps).result.to(head.of(out));
}

LAUNCH(THREADS, 0)
