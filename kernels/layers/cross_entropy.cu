// A block takes one row of f32 logits and writes its loss; a negative target has none.
// Given `d_logits`, it also writes the gradient of loss * weight * loss_scale. For that, the row's first KEPT logits wait
// in shared memory, and only the rest are read twice. A thread reads back only what it has stored itself.
#include "layers/log_softmax.cuh"

using Logits = Packed<float, VEC>;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
cross_entropy(Vector<float> losses, Matrix<T> d_logits, Matrix<float> logits, Vector<int> targets, Vector<float> weight,
              Vector<float> loss_scale, int vocab) {
    Logits* kept = &shared_memory<Logits>();
    wait_for_inputs();
    const float* row = logits[blockIdx.x];
    int target = targets[blockIdx.x];

    LogSoftmax logprob = log_softmax(row, vocab, [&](int col, Logits values) {
        if (col < KEPT) kept[col / VEC] = values;
    });
    if (threadIdx.x == 0) losses[blockIdx.x] = target < 0 ? 0.f : -logprob.of(row[target]);
    if (!d_logits) return;

    float scale = target < 0 ? 0.f : weight[0] * loss_scale[0];
    _Pragma("unroll 4") for (int col = threadIdx.x * VEC; col < vocab; col += THREADS * VEC) {
        Logits values = col < KEPT ? kept[col / VEC] : load<VEC>(row + col);
        float d[VEC];
        UNROLL for (int i = 0; i < VEC; i++) d[i] = (fast_exp(logprob.of(values[i])) - (col + i == target)) * scale;
        store(d_logits[blockIdx.x] + col, d);
    }
}

LAUNCH(THREADS, KEPT * sizeof(float))
