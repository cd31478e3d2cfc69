// out = plus + the weighted sum of each token's rows, in the order of its choices. A thread takes VEC neighbours.
// `plus` may be absent. Without `weights` it is the backward pass of dispatch.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
combine(Matrix<T> out, Matrix<T> rows, Matrix<T> plus, Vector<float> weights, Vector<int> chosen, Vector<int> row_of_choice,
        int tokens, int width) {
    auto [token, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (token >= tokens) return;

    bool routed = chosen[token * TOP_K] >= 0;
    Packed<T, VEC> terms[TOP_K], rest = load<VEC>(plus[token] + col, bool(plus));
    UNROLL for (int j = 0; j < TOP_K; j++) terms[j] = load<VEC>(rows[row_of_choice[token * TOP_K + j]] + col, routed);
    float sum[VEC];
    UNROLL for (int i = 0; i < VEC; i++) sum[i] = rest[i];
    UNROLL for (int j = 0; j < TOP_K; j++) {
        float weight = weights && routed ? weights[token * TOP_K + j] : 1.f;
        UNROLL for (int i = 0; i < VEC; i++) sum[i] = fmaf(terms[j][i], weight, sum[i]);
    }
    store(out[token] + col, sum);
}

LAUNCH(256, 0)
