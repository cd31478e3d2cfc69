// The forward pass of training, over the row's own keys. `all_stats` is absent unless a backward pass follows.
#include "attention/queries.cuh"
#include "attention/softmax.cuh"

extern "C" __global__ void __launch_bounds__(WARPGROUP, FAST ? 5 - DEPTH : 1)
attention(Matrix<T> y, Vector<SoftmaxStats> all_stats, Qkv q, Qkv kv, Matrix<T> earlier, Matrix<int> positions,
          int length, int capacity, float scale) {
    wait_for_inputs();
    Queries own(q, positions, length, capacity);
    auto note = [&](int r, float log_total) {
        if (all_stats && lane_id() % 4 == 0) own.row.stats(all_stats, own.tile, own.head)->log_total[place(2 * r).row] = log_total;
    };
    attend(own.of(y), scale, [&](auto use) { return own.walk(kv, earlier, use); }, note);
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
