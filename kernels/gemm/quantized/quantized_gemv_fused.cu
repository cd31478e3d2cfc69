// gemm/gemv_fused.cu for quantised weights: a norm, the product of quantized_gemv.cu and perhaps a convolution.
#include "layers/gemv_fusion.cuh"
#include "gemm/quantized/gemv.cuh"

static_assert(THREADS == 32 * WARPS && WIDTH == GROUPS * GROUP);

// Few registers, where the norm allows it, leave room for the next two kernels to start beside this one.
extern "C" __global__ void __launch_bounds__(THREADS, PIECES <= (GATED ? 3 : 2) ? 3 : 2)
quantized_gemv_fused(Vector<T> normed, Vector<float> total, Vector<Main> main, Vector<T> other, Vector<float> norm_weight,
                Vector<float> norm_bias, float eps, Vector<Out> out, Vector<Record> w, Vector<float> bias, int n,
                Vector<T> convolved, Matrix<float> states, Matrix<float> conv_weight, Vector<float> conv_bias,
                Vector<int> positions, Vector<int> slots, int first, int width) {
    Product& product = shared_memory<Product>();
    NormBefore norm(norm_weight, norm_bias);
    OutputAfter output(threadIdx.x, COLS, bias, n, states, conv_weight, conv_bias, positions, slots, first, width);
    product.start(w, n);
    wait_for_inputs();

    norm.apply(normed, total, main, other, eps).to(product.x);
    output.write(product.finish(w, n), out, convolved, width);
}

LAUNCH(THREADS, sizeof(Product))
