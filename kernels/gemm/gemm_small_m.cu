// The GEMM of streamed.cuh. The weights are on their way before the kernel that makes x has finished.
#include "gemm/streamed.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
gemm_small_m(Matrix<Out> out, Matrix<T> x, Matrix<T> w, Vector<float> bias, int m, int n, int k) {
    stream_weights(out, x, w, bias, blockIdx.x * ROWS, m, n, k, [] { wait_for_inputs(); });
}

LAUNCH(THREADS, STAGES * sizeof(Stage))
