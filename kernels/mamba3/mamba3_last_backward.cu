// For one sequence and head: adds the gradient of the recorded x to the last token's, and finds those of the record
// that the pass began with, which entered as Z += weight U. The gradient of `own` is that of the weight.
// The sequence's row of `partials` is what that gives to the gradient of mimo_x. Any of the states may be absent.
#include "lib/positions.cuh"
#include "mamba3/key.cuh"

extern "C" __global__ void __launch_bounds__(32)
mamba3_last_backward(Matrix<T> d_inputs, Matrix<float> partials, Matrix<float> d_initial, Matrix<float> d_final,
                     Matrix<float> d_initial_z, Matrix<float> initial, Matrix<T> inputs, Vector<float> mimo_x,
                     Vector<float> dt_bias, Matrix<int> positions, int length, float a_floor) {
    int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS;
    Last *d_old = last_of(d_initial, sequence, head), *d_last = last_of(d_final, sequence, head);
    wait_for_inputs();

    int t = d_last ? unpadded(positions[sequence], length) - 1 : -1;
    if (t >= 0) {
        T* dx = d_inputs[i64(sequence) * length + t] + X_AT + head * HEAD_DIM;
        for (int p = threadIdx.x; p < HEAD_DIM; p += 32) dx[p] = narrow<T>(widen(dx[p]) + d_last->x[p]);
    }
    if (!d_old) return;

    const Last* old = positions[sequence][0] > 0 ? last_of(initial, sequence, head) : nullptr;
    float weight = old ? Step(inputs[i64(sequence) * length], head, dt_bias[head], a_floor).previous_weight(old->own) : 0.f;
    Key keys[RANK], d_keys[RANK];
    if (old) repeat<RANK>([&](int r) { keys[r] = Key::from_state(old->key[r]); });
    float d_weight = 0.f;
    for (int p = 0; p < HEAD_DIM; p++) {
        Key dz = Key::from(d_initial_z[sequence] + i64(head * HEAD_DIM + p) * STATE);
        float x = old ? old->x[p] : 0.f, dx = 0.f;
        repeat<RANK>([&](int r) {
            int at = (head * RANK + r) * HEAD_DIM + p;
            float scale = MIMO ? mimo_x[at] : 1.f, along = warp_sum(dot(dz, keys[r]));
            d_keys[r].add(dz, weight * x * scale);
            dx = fmaf(along, scale, dx);
            if (MIMO && threadIdx.x == 0) partials[sequence][at] = weight * along * x;
        });
        d_weight = fmaf(dx, x, d_weight);
        if (threadIdx.x == 0) d_old->x[p] = weight * dx;
    }
    repeat<RANK>([&](int r) { d_keys[r].to_state(d_old->key[r]); });
    if (threadIdx.x == 0) d_old->own = d_weight;
}

LAUNCH(32, 0)
