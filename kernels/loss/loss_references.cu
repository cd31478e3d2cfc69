// A warp takes a row. shares.cuh has the method.
#include "loss/shares.cuh"

extern "C" __global__ void __launch_bounds__(256)
loss_references(Vector<float> references, Matrix<T> features, Matrix<T> head, Vector<int> targets, int rows, int width) {
    i64 row = global_thread() / 32;
    wait_for_inputs();
    if (row >= rows) return;

    int target = larger(targets[row], 0);
    float sum = 0.f;
    _Pragma("unroll 4") for (int col = lane_id() * 8; col < width; col += 32 * 8) {
        auto x = load<8>(features[row] + col), w = load<8>(head[target] + col);
        UNROLL for (int i = 0; i < 8; i++) sum = fmaf(x[i], w[i], sum);
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) references[row] = sum + HEADROOM;
}

LAUNCH(256, 0)
