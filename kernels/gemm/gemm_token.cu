// For one token: a norm, the product of gemm_few.cu and perhaps a convolution.
#include "gemm/few.cuh"
#include "layers/token.cuh"

struct Memory {
    Weights w;
    T x[WIDTH];
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
gemm_token(Vector<T> normed, Vector<float> total, Vector<Main> main, Vector<T> other, Vector<float> norm_weight,
           Vector<float> norm_bias, float eps, Vector<Out> out, const __grid_constant__ TensorMap w, Vector<float> bias, int n,
           Vector<T> convolved, Vector<float> state, Matrix<float> conv_weight, Vector<float> conv_bias, Vector<int> positions,
           int first, int width) {
    constexpr int STEPS = WIDTH / (DEPTH * TILE);
    Memory& memory = shared_memory<Memory>();
    if (threadIdx.x == PRODUCER) memory.w.start(w, blockIdx.x * COLS, STEPS, 0);
    NormBefore norm(norm_weight, norm_bias);
    int line = lane_id() / 4;  // the token fills all eight rows of the sums, so each row hands on another of them
    int own = line < 2 * OCTETS ? first_col() + line / 2 * 8 + lane_id() % 4 * 2 + line % 2 : COLS;
    OutputAfter output(own, COLS, bias, n, state, conv_weight, conv_bias, positions, first, width);
    wait_for_inputs();

    norm.apply(normed, total, main, other, eps).to(memory.x);
    __syncthreads();
    if (threadIdx.x == PRODUCER) memory.w.go_on(w, blockIdx.x * COLS, STEPS, 0, [](int) {});
    if (threadIdx.x >= PRODUCER) return;

    Sums sums = {};
    memory.w.multiply(sums, STEPS, [&](int step, int, int k) { return memory.x + step * DEPTH * TILE + k; });
    float sum = 0.f;
    UNROLL for (int i = 0; i < 2 * OCTETS; i++) sum = i == line ? sums[i / 2 * 4 + i % 2] : sum;
    output.write(sum, out, convolved, state, width);
}

LAUNCH(THREADS, sizeof(Memory))
