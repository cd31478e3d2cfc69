// Muon's last part: decays the weights, and steps against the orthogonal `updates`, whose matrices of `own` rows are padded
// to `tall`. Refreshes the weights' copy in T, if any, and clears the gradient.
#include "optim/status.cuh"

extern "C" __global__ void __launch_bounds__(256)
muon_apply(Matrix<float> master, Matrix<T> copy, Matrix<float> gradient, Matrix<Update> updates, Vector<Status> statuses,
           Vector<float> learning_rate, float scale, float decay, int own, int tall, int rows, int cols) {
    auto [row, col] = vector_of_thread<VEC>(cols);
    wait_for_inputs();
    if (row >= rows) return;

    auto old = load<VEC>(master[row] + col);
    auto update = load<VEC>(updates[row / own * tall + row % own] + col);
    float rate = learning_rate[0], w[VEC];
    UNROLL for (int i = 0; i < VEC; i++) w[i] = fmaf(-rate * decay, old[i], old[i]) - rate * scale * update[i];
    if (statuses[0].gradient_factor != 0) {
        store(master[row] + col, w);
        if (copy) store(copy[row] + col, w);
    }
    store<VEC>(gradient[row] + col, {});
}

LAUNCH(256, 0)
