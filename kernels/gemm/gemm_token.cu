// For one token: a norm, the product of gemm_few.cu and perhaps a convolution, with the bits of the three kernels.
// Every block works out the norm for itself, and the first also writes it. The norm is gated_norm's if GATED, and
// `main` and `other` are then y and z; otherwise it is add_norm's, and they are the residual and the branch.
// The convolution takes `width` outputs from column `first`, and updates its state in place.
#include "gemm/few.cuh"
#include "layers/filter.cuh"
#include "layers/row.cuh"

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
    if (threadIdx.x == 0) memory.w.start(w, STEPS, 0);
    Row gain = Row::from(norm_weight.data), shift = Row::from(norm_bias.data, CENTER);
    int col = blockIdx.x * COLS + threadIdx.x, channel = col - first, position = -1;
    bool owns = threadIdx.x < COLS && col < n, convolves = TAPS > 0 && owns && channel >= 0 && channel < width;
    float offset = owns && bias ? bias[col] : 0.f;
    Filter<larger(TAPS, 1), 1> filter;
    if (convolves) {
        filter.read(conv_weight, conv_bias, channel);
        position = __ldcg(positions.data);
        UNROLL for (int k = 1; k < TAPS; k++) filter.window[k][0] = __ldcg(state + ((k - 1) * width + channel));
    }
    wait_for_inputs();

    Row x = Row::from(main.data), second = Row::from(other.data, bool(other));
    if constexpr (GATED) {
        gated_rms_norm<GATE_FIRST>(x, second, gain, eps);
    } else {
        if (other) each([&](int i) { x[i] += second[i]; });
        if (other && blockIdx.x == 0) x.to(total.data);
        layer_norm<CENTER>(x, gain, shift, eps);
    }
    if (blockIdx.x == 0) x.to(normed.data);
    x.to_each([&](int k) { return memory.x[k / TILE] + (k % TILE ^ k / TILE % 8 * 8); });
    fence_shared();
    __syncthreads();
    if (shuffle(warp_id(), 0) >= 4) return;

    Sums sums = {};
    memory.w.multiply(
        sums, STEPS, [&](int step, int i) { return memory.x[step * DEPTH + i]; }, [&](int step) { memory.w.fetch(w, step, 0); });
    UNROLL for (int i = 0; i < COLS / 2; i += 4)
        if (threadIdx.x < 4) store<2>(memory.sums + 2 * i + 2 * threadIdx.x, {sums[i], sums[i + 1]});
    sync_warpgroup();
    if (!owns) return;

    float sum = memory.sums[threadIdx.x];
    out[col] = narrow<Out>(bias ? sum + offset : sum);
    if (!convolves) return;
    float result[1];
    filter.step(result, Packed<T, 1>{narrow<T>(bias ? sum + offset : sum)}, position);
    convolved[channel] = narrow<T>(SILU ? silu(result[0]) : result[0]);
    UNROLL for (int k = 1; k < TAPS; k++)
        if (position >= 0) state[(k - 1) * width + channel] = filter.window[k][0];
}

LAUNCH(THREADS, sizeof(Memory))
