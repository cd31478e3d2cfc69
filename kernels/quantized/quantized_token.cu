// gemm/gemm_token.cu for quantised weights: a norm, the product of quantized_lone.cu and perhaps a convolution.
#include "layers/filter.cuh"
#include "layers/row.cuh"
#include "quantized/lone.cuh"

static_assert(THREADS == 32 * WARPS && WIDTH == GROUPS * GROUP);

// Few registers, where the norm allows it, leave room for the next two kernels to start beside this one.
extern "C" __global__ void __launch_bounds__(THREADS, PIECES <= (GATED ? 3 : 2) ? 3 : 2)
quantized_token(Vector<T> normed, Vector<float> total, Vector<Main> main, Vector<T> other, Vector<float> norm_weight,
                Vector<float> norm_bias, float eps, Vector<Out> out, Vector<Record> w, Vector<float> bias, int n,
                Vector<T> convolved, Vector<float> state, Matrix<float> conv_weight, Vector<float> conv_bias,
                Vector<int> positions, int first, int width) {
    Product& product = shared_memory<Product>();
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
    product.start(w, n);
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
    x.to(product.x);
    float sum = product.finish(w, n);
    if (!owns) return;

    out[col] = narrow<Out>(bias ? sum + offset : sum);
    if (!convolves) return;
    float result[1];
    filter.step(result, Packed<T, 1>{narrow<T>(bias ? sum + offset : sum)}, position);
    convolved[channel] = narrow<T>(SILU ? silu(result[0]) : result[0]);
    UNROLL for (int k = 1; k < TAPS; k++)
        if (position >= 0) state[(k - 1) * width + channel] = filter.window[k][0];
}

LAUNCH(THREADS, sizeof(Product))
