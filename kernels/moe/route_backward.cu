// The gradient of the router's logits: through the weights and, given `weight`, from the load-balancing loss.
#include "moe/router.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
route_backward(Matrix<T> d_logits, Vector<float> d_weights, Vector<int> chosen, Vector<float> weights, Matrix<float> logits,
               Vector<int> counts, Vector<float> weight, Vector<float> loss_scale, float coefficient, float scale, int tokens) {
    i64 token = global_thread() / 32, first = token * TOP_K;
    wait_for_inputs();
    if (token >= tokens) return;

    bool padding = chosen[first] < 0;
    Scores scores(logits[token]);
    float d[OWN] = {}, is_chosen[OWN] = {}, along = 0.f;
    for (int j = 0; j < TOP_K && !padding; j++) {
        along = fmaf(d_weights[first + j], weights[first + j], along);
        UNROLL for (int i = 0; i < OWN; i++)
            if (expert_of(i) == chosen[first + j]) d[i] = d_weights[first + j] * scale, is_chosen[i] = 1.f;
    }
    if constexpr (NORMALIZE) {
        float total = scores.dot([&](int i) { return is_chosen[i]; }) + 1e-20f;
        UNROLL for (int i = 0; i < OWN; i++) d[i] = is_chosen[i] * (d[i] - along) / total;
    }

    if (weight) {
        float loads[OWN], choices = 0.f;
        UNROLL for (int i = 0; i < OWN; i++) choices += loads[i] = expert_of(i) < EXPERTS ? counts[expert_of(i)] : 0;
        float total = scores.dot([](int) { return 1.f; }), mean_load = scores.dot([&](int i) { return loads[i]; }) / total;
        float factor = coefficient * EXPERTS * weight[0] * loss_scale[0] / (fmaxf(warp_sum(choices), 1.f) * total);
        UNROLL for (int i = 0; i < OWN; i++) d[i] = fmaf(loads[i] - mean_load, factor, d[i]);
    }

    float mean = scores.dot([&](int i) { return d[i]; });
    UNROLL for (int i = 0; i < OWN; i++) {
        float d_logit = scores.of[i] * (SIGMOID ? d[i] * (1.f - scores.of[i]) : d[i] - mean);
        if (expert_of(i) < EXPERTS) d_logits[token][expert_of(i)] = narrow<T>(padding ? 0.f : d_logit);
    }
}

LAUNCH(THREADS, 0)
