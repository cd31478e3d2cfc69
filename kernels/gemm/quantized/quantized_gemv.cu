// out = x w^T (+ bias) for one token, in 16 bits. Constants: those of gemv.cuh, and Out.
#include "gemm/quantized/gemv.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, 3)
quantized_gemv(Vector<Out> out, Vector<T> x, Vector<Record> w, Vector<float> bias, int n) {
    Product& product = shared_memory<Product>();
    product.start(w, n);
    int col = blockIdx.x * COLS + threadIdx.x;
    bool owns = threadIdx.x < COLS && col < n;
    float offset = owns && bias ? bias[col] : 0.f;
    wait_for_inputs();

    UNROLL for (int first = 0; first < GROUPS * GROUP; first += 8 * 32 * WARPS)
        if (int k = first + 8 * threadIdx.x; k < GROUPS * GROUP) *reinterpret_cast<Packed<T, 8>*>(product.x + k) = load<8>(x + k);
    float sum = product.finish(w, n);
    if (owns) out[col] = narrow<Out>(bias ? sum + offset : sum);
}

LAUNCH(32 * WARPS, sizeof(Product))
