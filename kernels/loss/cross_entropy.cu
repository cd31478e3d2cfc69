// A block takes one row of f32 logits and writes its loss; a negative target has none.
// Given `d_logits`, it also writes the gradient of loss * weight * loss_scale. Rows' weights lie `weight_step` apart.
#include "layers/log_softmax.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
cross_entropy(Vector<float> losses, Matrix<T> d_logits, Matrix<float> logits, Vector<int> targets, Vector<float> weights,
              int weight_step, Vector<float> loss_scale, int vocab) {
    wait_for_inputs();
    const float* row = logits[blockIdx.x];
    int target = targets[blockIdx.x];

    LogSoftmax logprob = log_softmax<THREADS, (VEC > 1)>(row, vocab);
    if (threadIdx.x == 0) losses[blockIdx.x] = target < 0 ? 0.f : -logprob.of(row[target]);
    if (!d_logits) return;

    float scale = target < 0 ? 0.f : weights[blockIdx.x * weight_step] * loss_scale[0];
    _Pragma("unroll 4") for (int col = threadIdx.x * VEC; col < vocab; col += THREADS * VEC) {
        auto values = load<VEC>(row + col);
        float d[VEC];
        UNROLL for (int i = 0; i < VEC; i++) d[i] = (fast_exp(logprob.of(values[i])) - (col + i == target)) * scale;
        store(d_logits[blockIdx.x] + col, d);
    }
}

LAUNCH(THREADS, 0)
