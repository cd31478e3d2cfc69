// out = rms(y * silu(z)) * weight if GATE_FIRST, else rms(y) * weight * silu(z).
// A block takes one group of WIDTH channels of one row.
#include "layers/normed.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
gated_norm(Matrix<T> out, Matrix<T> y, Matrix<T> z, Vector<float> weight, float eps, int groups, Matrix<u8> codes,
           Matrix<float> scales) {
    int row = blockIdx.x / groups, first = blockIdx.x % groups * WIDTH;
    Row gain = Row::from(weight + first);
    wait_for_inputs();

    Row x = Row::from(y[row] + first), gate = Row::from(z[row] + first);
    write_normed(gated_rms_norm<GATE_FIRST>(x, gate, gain, eps).result, out, codes, scales, row, first);
}

LAUNCH(THREADS, 0)
