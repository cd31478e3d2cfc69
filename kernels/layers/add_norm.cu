// sum = residual + branch;  out = rms(sum) * weight, or LayerNorm with a bias if CENTER.
// A block takes one row. The branch, and then the sum, may be absent.
#include "layers/normed.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
add_norm(Matrix<T> out, Matrix<float> sum, Matrix<float> residual, Matrix<T> branch, Vector<float> weight, Vector<float> bias,
         float eps, Matrix<u8> codes, Matrix<float> scales) {
    i64 row = blockIdx.x;
    Row gain = Row::from(weight.data), shift = Row::from(bias.data, CENTER);
    wait_for_inputs();

    Row x = Row::from(residual[row]), added = Row::from(branch[row], bool(branch));
    if (branch) {
        each([&](int i) { x[i] += added[i]; });
        x.to(sum[row]);
    }
    write_normed(layer_norm<CENTER>(x, gain, shift, eps).result, out, codes, scales, row, 0);
}

LAUNCH(THREADS, 0)
