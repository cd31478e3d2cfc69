// A block takes one row of logits and writes its loss; a negative target has none.
// Given a weight, it then overwrites the row with the gradient of loss * weight * loss_scale.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2048 / larger(THREADS, 128))
cross_entropy(Vector<float> losses, Matrix<T> logits, Vector<int> targets, Vector<float> weight, Vector<float> loss_scale,
              int vocab) {
    wait_for_inputs();
    T* row = logits[blockIdx.x];
    int target = targets[blockIdx.x];
    __shared__ float chosen;
    if (threadIdx.x == 0) chosen = widen(row[larger(target, 0)]);

    // One pass finds the largest logit and the sum of exponentials relative to it, in base 2.
    float top = -1e30f, sum = 0.f;
    _Pragma("unroll 2") for (int col = threadIdx.x * VEC; col < vocab; col += THREADS * VEC) {
        auto values = load<VEC>(row + col);
        float new_top = top;
        UNROLL for (int i = 0; i < VEC; i++) new_top = fmaxf(new_top, values[i] * LOG2_E);
        sum *= fast_exp2(top - new_top);
        UNROLL for (int i = 0; i < VEC; i++) sum += fast_exp2(fmaf(values[i], LOG2_E, -new_top));
        top = new_top;
    }
    float row_top = block_max<THREADS>(top);
    float log2_total = row_top + log2f(block_sum<THREADS>(sum * fast_exp2(top - row_top)));
    if (threadIdx.x == 0) {
        float loss = fmaf(log2_total, LN_2, -chosen);  // rounding can take it just below zero
        losses[blockIdx.x] = target < 0 || loss < 0.f ? 0.f : loss;
    }
    if (!weight) return;

    float scale = target < 0 ? 0.f : weight[0] * loss_scale[0];
    for (int col = threadIdx.x * VEC; col < vocab; col += THREADS * VEC) {
        auto values = load<VEC>(row + col);
        float d[VEC];
        UNROLL for (int i = 0; i < VEC; i++)
            d[i] = (fast_exp2(fmaf(values[i], LOG2_E, -log2_total)) - (col + i == target)) * scale;
        store(row + col, d);
    }
}

LAUNCH(THREADS, 0)
