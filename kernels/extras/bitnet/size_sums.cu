// Each block's part of the sum of a matrix's sizes. A thread takes VEC neighbours at a time.
// The sum is in f64, so that values of equal size have exactly that mean, which is the ternary codes' threshold.
#include "extras/bitnet/sizes.cuh"

extern "C" __global__ void __launch_bounds__(1024) size_sums(Vector<f64> parts, Matrix<T> x, int rows, int width) {
    int across = width / VEC;
    wait_for_inputs();

    f64 sum = 0;
    _Pragma("unroll 2") for (i64 at = global_thread(); at < i64(rows) * across; at += gridDim.x * 1024) {
        auto values = load<VEC>(x[at / across] + at % across * VEC);
        UNROLL for (int i = 0; i < VEC; i++) sum += size_of(values[i]);
    }
    sum = exact_block_sum<1024>(sum);
    if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

LAUNCH(1024, 0)
