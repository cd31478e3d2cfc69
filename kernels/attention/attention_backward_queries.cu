// The queries' gradients. With P the probabilities, formed again from the stats:
//
//     dS = P * (dy v^T - dy . y)          dq = scale dS k
//
// It also completes the stats for attention_backward_kv.
#include "attention/queries.cuh"

extern "C" __global__ void __launch_bounds__(WARPGROUP, FAST ? 4 - DEPTH : 1)
attention_backward_queries(Matrix<T> dq, Vector<SoftmaxStats> all_stats, Matrix<T> dy, Matrix<T> y, Qkv q, Qkv kv,
                           Matrix<T> earlier, Matrix<int> positions, int length, int capacity, float scale) {
    wait_for_inputs();
    Queries own(q, positions, length, capacity);
    SoftmaxStats& stats = *own.row.stats(all_stats, own.tile, own.head);

    Left d_out[DEPTH];
    RowSums dots;
    UNROLL for (int n = 0; n < DEPTH; n++) {
        d_out[n] = load_left(own.of(dy)[n]);
        Left out = load_left(own.of(y)[n]);
        each([&](Place at) { dots.add(at, d_out[n][at], out[at]); });
    }
    float factor = scale * LOG2_E, log_total[2], mean[2];
    UNROLL for (int r = 0; r < 2; r++) {
        int row = place(2 * r).row;
        log_total[r] = stats.log_total[row], mean[r] = warp_sum<4>(dots.values[r]);
        if (lane_id() % 4 == 0) stats.mean[row] = mean[r], stats.first_seen[row] = own.first_seen[r];
    }

    Tile d_queries[DEPTH] = {};
    own.walk(kv, earlier, [&](Tile& scores, Stage& stage, int) {
        Tile d_weights = {};
        UNROLL for (int n = 0; n < DEPTH; n++) start_abt(d_weights, d_out[n], stage.values[n]);
        each([&](Place at) { scores[at] = fast_exp2(fmaf(scores[at], factor, -log_total[at.which_row()])); });
        finish(d_weights);
        Left d_scores = make_left([&](Place at) { return scores[at] * (d_weights[at] - mean[at.which_row()]); });
        UNROLL for (int n = 0; n < DEPTH; n++) start_ab(d_queries[n], d_scores, stage.keys[n]);
        finish(d_queries);
    });

    UNROLL for (int n = 0; n < DEPTH; n++) {
        each([&](Place at) { d_queries[n][at] *= scale; });
        store(own.of(dq)[n], d_queries[n]);
    }
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
