// Muon's first part, for matrices of `size` elements that lie one after another. PARTS blocks share each.
// It advances the momentum, leaves Nesterov's direction in place of the gradient, and sums that direction's squares.
#include "optim/status.cuh"

extern "C" __global__ void __launch_bounds__(256)
muon_momentum(Vector<float> square_sums, Vector<float> gradient, Vector<float> momentum, Vector<Status> statuses, float decay,
              int size) {
    wait_for_inputs();
    float factor = statuses[0].gradient_factor, sum = 0.f;
    i64 start = i64(blockIdx.x / PARTS) * size;
    _Pragma("unroll 2") for (i64 at = (blockIdx.x % PARTS * 256 + threadIdx.x) * VEC; at < size; at += PARTS * 256 * VEC) {
        auto g = load<VEC>(gradient + start + at), old = load<VEC>(momentum + start + at);
        float m[VEC], direction[VEC];
        UNROLL for (int i = 0; i < VEC; i++) {
            float clipped = g[i] * factor;
            m[i] = fmaf(1.f - decay, clipped - old[i], old[i]);
            direction[i] = fmaf(decay, m[i] - clipped, clipped);
            sum = fmaf(direction[i], direction[i], sum);
        }
        if (factor != 0.f) store(momentum + start + at, m);
        store(gradient + start + at, direction);
    }
    sum = block_sum<256>(sum);
    if (threadIdx.x == 0) square_sums[blockIdx.x] = sum;
}

LAUNCH(256, 0)
