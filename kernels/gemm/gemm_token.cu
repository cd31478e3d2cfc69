// For one token: a norm, the product of gemm_few.cu and perhaps a convolution.
#include "gemm/few.cuh"
#include "layers/token.cuh"

// x has a line of 128 bytes for each tile, swizzled as if the lines were the rows of one.
struct Memory {
    T x[ceil_div(WIDTH, 8 * TILE) * 8][TILE];
    Weights w;
    float sums[COLS];
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
gemm_token(Vector<T> normed, Vector<float> total, Vector<Main> main, Vector<T> other, Vector<float> norm_weight,
           Vector<float> norm_bias, float eps, Vector<Out> out, const __grid_constant__ TensorMap w, Vector<float> bias, int n,
           Vector<T> convolved, Vector<float> state, Matrix<float> conv_weight, Vector<float> conv_bias, Vector<int> positions,
           int first, int width) {
    constexpr int STEPS = WIDTH / (DEPTH * TILE);
    Memory& memory = shared_memory<Memory>();
    if (threadIdx.x == PRODUCER) memory.w.start(w, STEPS, 0);
    NormBefore norm(norm_weight, norm_bias);
    OutputAfter output(COLS, bias, n, state, conv_weight, conv_bias, positions, first, width);
    wait_for_inputs();

    Row x = norm.apply(normed, total, main, other, eps);
    x.to_each([&](int k) { return memory.x[k / TILE] + (k % TILE ^ k / TILE % 8 * 8); });
    fence_shared();
    __syncthreads();
    if (shuffle(warp_id(), 0) >= PRODUCER / 32) {
        if (threadIdx.x == PRODUCER) memory.w.go_on(w, STEPS, 0, [](int) {});
        return;
    }

    Sums sums = {};
    memory.w.multiply(sums, STEPS, [&](int step, int i) { return memory.x[step * DEPTH + i]; });
    UNROLL for (int i = 0; i < COLS / 2; i += 4)
        if (threadIdx.x < 4) store<2>(memory.sums + 2 * i + 2 * threadIdx.x, {sums[i], sums[i + 1]});
    sync_warpgroup();
    if (output.owns) output.write(memory.sums[threadIdx.x], out, convolved, state, width);
}

LAUNCH(THREADS, sizeof(Memory))
