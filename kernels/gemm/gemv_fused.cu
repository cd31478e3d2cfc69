// For one token: the product of gemm_small_m_hopper.cu, perhaps after a norm and before a convolution.
#include "gemm/small_m.cuh"
#include "layers/gemv_fusion.cuh"

struct SharedStorage {
    Weights w;
    T x[WIDTH];
};

// Two EARLY blocks share an SM, and must leave a third of its registers to the small kernels between them.
extern "C" __global__ void __launch_bounds__(THREADS, EARLY ? 3 : 2)
gemv_fused(Vector<T> normed, Vector<float> total, Vector<Main> main, Vector<T> other, Vector<float> norm_weight,
           Vector<float> norm_bias, float eps, Vector<Out> out, const __grid_constant__ TensorMap w, Vector<float> bias, int n,
           Vector<T> convolved, Matrix<float> states, Matrix<float> conv_weight, Vector<float> conv_bias, Vector<int> positions,
           Vector<int> slots, int first, int width) {
    constexpr int STEPS = WIDTH / (DEPTH * TILE);
    SharedStorage& memory = shared_memory<SharedStorage>();
    if (threadIdx.x == PRODUCER) memory.w.start<EARLY && STAGES != 1>(w, blockIdx.x * COLS, STEPS, 0);
    __syncwarp();  // or the other lanes' wait for the inputs would hold up this one too
    NormBefore norm(norm_weight, norm_bias);
    // The token fills all eight places of the product, so four lanes hold the same sums. Each hands on another of them.
    int own = lane_id() % 4, own_col = own < 2 * PANELS && threadIdx.x < PRODUCER ? cell_of(2 * own).col : COLS;
    OutputAfter output(own_col, COLS, bias, n, states, conv_weight, conv_bias, positions, slots, first, width);
    wait_for_inputs();

    norm.apply(normed, total, main, other, eps).to(memory.x);
    __syncthreads();
    if (!multiplies()) {
        if (threadIdx.x == PRODUCER) memory.w.go_on(w, blockIdx.x * COLS, STEPS, 0, [](int) {});
        return;
    }

    Sums sums = {};
    memory.w.multiply<TILE>(sums, STEPS, [&](Place place, int, int k) { return memory.x + place.step * DEPTH * TILE + k; });
    float sum = 0.f;
    UNROLL for (int i = 0; i < 2 * PANELS; i++) sum = i == own ? sums[2 * i] : sum;
    output.write(sum, out, convolved, width);
}

LAUNCH(THREADS, sizeof(SharedStorage))
