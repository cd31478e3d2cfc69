// One AdamW update of 4 * quads weights. Refreshes their copy in T, if any, and clears the gradient.
#include "optim/status.cuh"

extern "C" __global__ void __launch_bounds__(256)
adamw(Vector<float> master, Vector<T> copy, Vector<float> gradient, Vector<float> mean, Vector<float> square,
      Vector<Status> statuses, Vector<float> learning_rate, u32 quads, float one_minus_beta1, float one_minus_beta2,
      float eps, float decay) {
    wait_for_inputs();
    if (global_thread() >= quads) return;
    i64 at = 4 * global_thread();
    auto old_w = load<4>(master + at), g = load<4>(gradient + at), old_m = load<4>(mean + at), old_v = load<4>(square + at);
    float factor = statuses[0].gradient_factor, updates = statuses[0].updates, rate = learning_rate[0];

    float step = rate / -expm1f(updates * log1pf(-one_minus_beta1));
    float unbias = rsqrtf(-expm1f(updates * log1pf(-one_minus_beta2)));
    float w[4], m[4], v[4];
    UNROLL for (int i = 0; i < 4; i++) {
        float clipped = g[i] * factor;
        m[i] = fmaf(one_minus_beta1, clipped - old_m[i], old_m[i]);
        v[i] = fmaf(one_minus_beta2, fmaf(clipped, clipped, -old_v[i]), old_v[i]);
        w[i] = fmaf(-rate * decay, old_w[i], old_w[i]) - step * m[i] * fast_reciprocal(fmaf(fast_root(v[i]), unbias, eps));
    }
    if (factor != 0.f) {
        store(master + at, w);
        store(mean + at, m);
        store(square + at, v);
        if (copy) store(copy + at, w);
    }
    store<4>(gradient + at, {});
}

LAUNCH(256, 0)
