// A warp takes a row. shares.cuh has the method. Without `shares` it only writes the loss.
#include "loss/shares.cuh"

extern "C" __global__ void __launch_bounds__(256)
loss_finish(Vector<float> losses, Matrix<T> shares, Vector<float> factors, Matrix<T> scaled, Matrix<T> features,
            Matrix<Mass> masses, Vector<float> target_logits, Vector<float> references, Vector<int> targets,
            Vector<float> weights, int weight_step, Vector<float> loss_scale, int groups, int rows, int width) {
    i64 row = global_thread() / 32;
    wait_for_inputs();
    if (row >= rows) return;

    int target = targets[row];
    float reference = references[row], total = 0.f;
    MassOfRow mass;
    _Pragma("unroll 4") for (int group = lane_id(); group < groups; group += 32) {
        Mass own = masses[row][group];
        mass.add(own);
        total += own.sum * share_factor(own.top, reference);
    }
    LogSoftmax logprob = mass.finish();
    if (lane_id() == 0) losses[row] = target < 0 ? 0.f : -logprob.of(target_logits[row]);
    if (!shares) return;

    total = warp_sum(total);
    float factor = target < 0 ? 0.f : weights[row * weight_step] * loss_scale[0] / total;
    if (lane_id() == 0) factors[row] = factor;
    if (lane_id() == 0 && target >= 0) shares[row][target] = narrow<T>(total * expm1f(logprob.of(target_logits[row])));
    for (int col = lane_id() * 8; col < width; col += 32 * 8) {
        auto x = load<8>(features[row] + col);
        float values[8];
        UNROLL for (int i = 0; i < 8; i++) values[i] = x[i] * factor;
        store(scaled[row] + col, values);
    }
}

LAUNCH(256, 0)
