// The outputs, by a running softmax: each row keeps its highest score so far, and shrinks its sums when that rises.
// A tile that a row does not see changes none of its bits. `all_stats` is absent unless a backward pass follows.
#include "attention/queries.cuh"

extern "C" __global__ void __launch_bounds__(WARPGROUP, FAST ? 5 - DEPTH : 1)
attention(Matrix<T> y, Vector<SoftmaxStats> all_stats, Matrix<T> q, Matrix<T> kv, Matrix<T> earlier, Matrix<int> positions,
          int length, int capacity, float scale) {
    wait_for_inputs();
    Queries own(q, positions, length, capacity);
    float factor = scale * LOG2_E, peak[2] = {LOWEST, LOWEST};
    RowSums totals;
    Tile out[DEPTH] = {};

    own.walk(kv, earlier, [&](Tile& scores, Stage& stage) {
        float best[2] = {-infinity(), -infinity()}, shrink[2];
        each([&](Place at) { best[at.which_row()] = fmaxf(best[at.which_row()], scores[at]); });
        UNROLL for (int r = 0; r < 2; r++) {
            float higher = fmaxf(peak[r], factor * warp_reduce<4>(best[r], [](float a, float b) { return fmaxf(a, b); }));
            shrink[r] = fast_exp2(peak[r] - higher);
            totals.values[r] *= shrink[r];
            peak[r] = higher;
        }
        each([&](Place at) {
            scores[at] = fast_exp2(fmaf(scores[at], factor, -peak[at.which_row()]));
            totals.add(at, scores[at]);
        });
        Left weights = to_left(scores);
        UNROLL for (int n = 0; n < DEPTH; n++) {
            each([&](Place at) { out[n][at] *= shrink[at.which_row()]; });
            add_ab(out[n], weights, stage.values[n]);
        }
    });

    float inverse[2];
    UNROLL for (int r = 0; r < 2; r++) {
        float total = warp_sum<4>(totals.values[r]);
        inverse[r] = fast_reciprocal(total);
        if (all_stats && lane_id() % 4 == 0)
            own.row.stats(all_stats, own.tile, own.head)->log_total[place(2 * r).row] = peak[r] + log2f(total);
    }
    UNROLL for (int n = 0; n < DEPTH; n++) {
        each([&](Place at) { out[n][at] *= inverse[at.which_row()]; });
        store(own.of(y)[n], out[n]);
    }
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
